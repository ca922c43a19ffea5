"""Learn which inputs a module takes, so that the synthetic inputs of the checks are valid."""

from __future__ import annotations

import bisect
import dataclasses
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from onnxpress.errors import OnnxpressError
from onnxpress.export.modules.free_axes import FreeAxes, Group
from onnxpress.export.modules.input_uses import Uses
from onnxpress.export.modules.probing import Probe
from onnxpress.graph.ports import InputSpec
from onnxpress.runtime.padding import is_mask, usual_padding
from onnxpress.runtime.tensors import Tensors

_HIDDEN = -10_000.0  # the padding value of an additive attention mask
_SHORT, _ADDED = 8, 3
_SOUNDS_LIKE_A_POSITION = re.compile(r"idx|index|indices|pos|start|end")


@dataclass(frozen=True)
class ValidInputs:
    specs: list[InputSpec]
    paddings: dict[str, float]  # the padding value of each input that was seen to mask positions
    to_trace: Tensors


def learn_inputs(probe: Probe, axes: FreeAxes, uses: Uses, longest: int) -> ValidInputs:
    """Probe each input's valid lengths, values and padding. Lengths are tried up to `longest`, or the example's."""
    example, names = probe.feed, {axis: name for name, group in axes.groups.items() for axis in group}
    shapes = {
        name: tuple(names.get((name, axis), size) for axis, size in enumerate(array.shape))
        for name, array in example.items()
    }
    probe = probe.resized(axes.groups[axes.batch], 2) if axes.batch else probe
    groups = {name: group for name, group in axes.groups.items() if name != axes.batch}
    lengths = {name: _sizes_taken(probe, group, longest) for name, group in groups.items()}
    to_trace = _to_trace(probe, axes, lengths)
    for name, group in groups.items():  # short rows make the rest cheap
        short = probe.resized(group, min(lengths[name].start + _SHORT, max(lengths[name][-1] - _ADDED, 1)))
        probe = short if short.works() else probe
    specs, paddings = [], dict[str, float]()
    for name, array in example.items():
        spec = InputSpec(name, array.dtype, shapes[name], uses.table_rows.get(name), lengths=lengths)
        along = groups.get(str(shapes[name][1])) if array.ndim == 2 else None
        if is_mask(name):
            guesses = _mask_paddings(name, array)
            shown = [value for value in guesses if along and _hides(probe, along, name, value, float(value == 0))]
            # A fixed length cannot be padded to test the mask, so there the best guess is taken.
            paddings |= {name: (shown or guesses)[0]} if shown or (array.ndim == 2 and not along) else {}
            spec = dataclasses.replace(spec, padding=(shown or guesses)[0])
        elif spec.limit is not None and along and not any(is_mask(other) for other, _ in along):
            ids = dict.fromkeys([uses.pad_ids.get(name, 0), 0, 1])
            # If several ids work as padding, the model is merely causal.
            shown = [value for value in ids if _hides(probe, along, name, value, None)]
            if len(shown) == 1:
                paddings[name] = shown[0]
                spec = dataclasses.replace(spec, padding=shown[0])
        elif spec.limit is None:
            into = next(_lengths_pointed_into(probe, name, example, shapes, axes), None)
            spec = dataclasses.replace(spec, points_into=into, bounds=_bounds(array))
        specs.append(spec)
    return ValidInputs(specs, paddings, to_trace)


def _sizes_taken(probe: Probe, group: Group, longest: int) -> range:
    """Find the sizes that `group` takes. Position embeddings set a maximum, and unpadded convolutions a minimum."""
    size = probe.size(group[0])

    def works(other: int) -> bool:
        return probe.resized(group, other).works()

    least = 1 if works(1) else bisect.bisect_left(range(size), True, 1, key=works)
    if size >= longest or works(longest):
        return range(least, max(size, longest) + 1)
    return range(least, bisect.bisect_left(range(longest), True, size + 1, key=lambda other: not works(other)))


def _to_trace(probe: Probe, axes: FreeAxes, lengths: Mapping[str, range]) -> Tensors:
    """Pick sizes to trace, near the example's. Tracing would specialize on 1, on a limit, or on two equal sizes."""
    used = {1}
    for name, group in sorted(axes.groups.items(), key=lambda item: item[0] != axes.batch):
        size, taken = probe.size(group[0]), lengths.get(name, range(2, _SHORT))
        nearby = [size, *(size + sign * step for step in range(1, _SHORT) for sign in (-1, 1)), 2 * size]
        fresh = (other for other in nearby if other in taken[:-1] and other not in used)
        size = next((other for other in fresh if probe.resized(group, other).works()), size)
        probe = probe.resized(group, size)
        used.add(size)
    return probe.feed


def _mask_paddings(name: str, example: np.ndarray) -> list[float]:
    """Guess the mask's padding value, likeliest first. Its first element is usually a real token."""
    if example.min() < 0:
        return [_HIDDEN]
    if example.flat[0]:
        return [0, 1]
    if example.dtype.kind == "f" and not example.any():
        return [_HIDDEN, 1]
    is_left_padded = example.flat[-1] and not usual_padding(name, example.dtype)
    return [0, 1] if is_left_padded and example.ndim == 2 else [1, 0]


def _hides(probe: Probe, along: Group, name: str, padding: float, real: float | None) -> bool:
    """Whether the answers stay the same when positions are added at which `name` holds `padding`."""
    size = probe.size(along[0])
    before = probe.filled(name, real) if real is not None else probe
    if real is None:  # for token ids, so that none in the example is taken for padding
        before = probe.changed({name: np.maximum(probe.feed[name], 2).astype(probe.feed[name].dtype)})
    after = before.resized(along, size + _ADDED)
    after.feed[name][:, size:] = padding
    try:
        short, long = before.run(before.feed), after.run(after.feed)
    except OnnxpressError:
        return False
    return all(
        long[key].ndim == array.ndim and same_values(array, long[key][tuple(map(slice, array.shape))])
        for key, array in short.items()
    )


def same_values(left: np.ndarray, right: np.ndarray) -> bool:
    if left.shape != right.shape or not np.isfinite(left).all():
        return False
    return bool(np.allclose(left, right, rtol=0, atol=1e-4 * float(np.abs(left).max(initial=0))))


def _lengths_pointed_into(
    probe: Probe, name: str, example: Tensors, shapes: Mapping[str, tuple[int | str, ...]], axes: FreeAxes
) -> Iterator[int | str]:
    """Yield the axes that the input `name` indexes: it may hold their last position, but not the one after."""
    if example[name].dtype.kind not in "iu" or example[name].min() < 0 or "len" in name:
        return
    sizes = {
        dim: (probe.size((other, axis)), example[other].shape[axis])
        for other, shape in shapes.items()
        for axis, dim in enumerate(shape[:2])
        if other != name and dim != axes.batch
    }
    fitting = [dim for dim, (size, first) in sizes.items() if example[name].max() < first]
    fitting = [dim for dim in fitting if probe.filled(name, sizes[dim][0] - 1).works()]
    yield from (dim for dim in fitting if not probe.filled(name, sizes[dim][0]).works())
    if _SOUNDS_LIKE_A_POSITION.search(name):  # an index that is only compared with a range never fails
        yield from fitting


def _bounds(example: np.ndarray) -> tuple[float, float] | None:
    """Return the range for synthetic values, or None for standard normal ones, as for signed or all-zero floats."""
    least, most = example.min().item(), example.max().item()
    if example.dtype.kind == "f" and (not np.isfinite([least, most]).all() or least < 0 or most == 0):
        return None
    return (least, most) if least < most or example.dtype.kind != "f" or not example.ndim else (most / 2, most)
