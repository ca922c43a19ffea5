"""Generate valid random inputs for a graph, at shapes that tracing never saw."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from onnxpress.graph.ports import BATCH, LENGTH, InputSpec
from onnxpress.runtime.padding import is_mask, usual_padding
from onnxpress.runtime.tensors import Array

DUMMY = "made-up"  # the origin of such samples, as results name it
_IMAGE_SIDE = 224
_SPECIAL_IDS = 4  # tokenizers put padding and the like first
_FIRST_FRAME, _FRAME = 400, 320  # audio samples; a case's length counts frames of 20 ms at 16 kHz
LONGEST_BATCH = 2048  # tokens in each of a trial's two rows

_RealTokens = Callable[[int, int], Array]  # maps (rows, length) to a mask that is True at the real tokens


@dataclass(frozen=True)
class Case:
    batch: int
    length: int
    padding: str = ""  # "right", "left", "holes", or none
    others: tuple[tuple[str, int], ...] = ()  # the free axes that are known to be independent of `length`

    @classmethod
    def of(cls, specs: Sequence[InputSpec], sizes: Mapping[str, int]) -> Case:
        """Make a case from a size for each dynamic axis. A checkpoint's only length axis is the sequence's."""
        lengths = [(name, sizes[name]) for name in _known_lengths(specs) or sizes.keys() & {LENGTH}]
        batch = next((size for name, size in sizes.items() if name not in dict(lengths)), 1)
        return cls(batch, lengths[0][1] if lengths else 1, "", tuple(lengths[1:]))

    def describe(self, specs: Sequence[InputSpec]) -> str:
        if not has_length(specs):
            return f"batch of {self.batch}"
        padding = {"": "", "holes": ", holes in the mask"}.get(self.padding, f", {self.padding} padding")
        return f"{self.batch} x {self.length}{''.join(f' x {size}' for _, size in self.others)}{padding}"


def has_length(specs: Sequence[InputSpec]) -> bool:
    if any(spec.lengths is not None for spec in specs):
        return bool(_known_lengths(specs))
    return any(isinstance(dim, str) for spec in specs if not _is_image(spec) for dim in spec.shape[1:])


def unseen_cases(specs: Sequence[InputSpec], max_length: int) -> list[Case]:
    """Return the distinct combinations of batch size, length and padding to test, as far as the inputs allow."""
    batch = next((spec.shape[0] for spec in specs if len(spec.shape) > 1), "")
    marking = [spec for spec in specs if is_mask(spec.name) or spec.padding is not None]
    length = next((spec.shape[1] for spec in marking if len(spec.shape) == 2), "")
    longest = min(max_length, LONGEST_BATCH)
    wanted = [(1, 1, ""), (2, 13, ""), (5, 23, "right"), (4, 17, "left"), (2, 11, "holes"), (2, longest, "right")]
    if max_length > longest:  # one row, since the original may need memory for each pair of tokens
        wanted, longest = [*wanted, (1, max_length, "")], max_length
    if not has_length(specs) and not marking:
        wanted = [(1, 1, ""), (2, 1, "")]
    cases = []
    for rows, columns, padding in wanted:
        # The length axes get different sizes, to expose a graph that confuses two of them.
        known = [
            (name, _within(sizes, min(columns, longest), step=2 * place))
            for place, (name, sizes) in enumerate(_known_lengths(specs).items())
        ]
        own = known[0][1] if known else length if isinstance(length, int) else min(columns, longest)
        cases.append(Case(batch if isinstance(batch, int) else rows, own, padding if marking else "", tuple(known[1:])))
    return list(dict.fromkeys(cases))


def make_feed(specs: Sequence[InputSpec], case: Case, pad_id: int | None = None, seed: int = 0) -> dict[str, Array]:
    waveforms = [spec for spec in specs if spec.name == "input_values" and spec.shape and spec.lengths is None]
    if any(isinstance(spec.shape[-1], str) for spec in waveforms):
        case = dataclasses.replace(case, length=_FIRST_FRAME + (case.length - 1) * _FRAME)
    random = np.random.default_rng([seed, case.batch, case.length])
    real_tokens = functools.cache(functools.partial(_real_tokens, case.padding, random))
    real = real_tokens(case.batch, case.length)
    feed = {}
    for spec in specs:
        shape = _shape(spec, case)
        if is_mask(spec.name):
            values = _mask(spec, shape, real, real_tokens)
        elif spec.points_into is not None:
            length = spec.points_into if isinstance(spec.points_into, int) else _size(spec.points_into, case)
            values = _positions(shape, real_tokens(shape[0] if shape else 1, length), random)
        elif spec.dtype.kind not in "iu":
            values = _fractions(spec, shape, random)
        elif "position" in spec.name and shape == real.shape:
            values = np.maximum(real.cumsum(1) - 1, 0)
        elif spec.limit is not None:
            values = random.integers(_SPECIAL_IDS if spec.limit > 4 * _SPECIAL_IDS else 0, spec.limit, shape)
            if spec.last is not None:
                values = np.where(values == spec.last, (values + 1) % spec.limit, values)
                values[np.arange(len(real)), (real * np.arange(1, case.length + 1)).argmax(1)] = spec.last
            if spec.padding is not None and len(shape) == 2:  # the model detects padding by this id, and has no mask
                others = np.where(values == spec.padding, (values + 1) % spec.limit, values)
                values = np.where(real_tokens(*shape), others, spec.padding)
            elif pad_id is not None and spec.name == "input_ids" and shape == real.shape:
                values = np.where(real, values, pad_id)
        elif "len" in spec.name:
            values = np.full(shape, min([case.length, *(size for _, size in case.others)]))
        elif spec.bounds is not None:
            values = random.integers(int(spec.bounds[0]), int(spec.bounds[1]), shape, endpoint=True)
        else:  # nothing says what is valid, but 0 and 1 nearly always are
            values = random.integers(0, min(2, case.length), shape)
        feed[spec.name] = np.asarray(values).astype(spec.dtype)
    return feed


def feed_like(specs: Sequence[InputSpec], example: Mapping[str, Array], seed: int) -> dict[str, Array]:
    """Return a random feed with the shapes of `example` and none of its values."""
    given = [spec for spec in specs if spec.name in example]
    sizes = {dim: size for spec in given for dim, size in zip(spec.shape, example[spec.name].shape, strict=False)}
    fixed = [
        dataclasses.replace(spec, shape=example[spec.name].shape, points_into=sizes.get(spec.points_into or -1))
        for spec in given
    ]
    lengths = [int(dim) for spec in fixed for dim in spec.shape[1:2]]
    return make_feed(fixed, Case(1, min(lengths, default=1)), seed=seed)


def _known_lengths(specs: Sequence[InputSpec]) -> dict[str, range]:
    return {name: sizes for spec in specs for name, sizes in (spec.lengths or {}).items()}


def _within(sizes: range, place: int, step: int) -> int:
    """Return the `place`th of `sizes`, or else the last, moved by `step`: down if there is room, and otherwise up."""
    index = min(place, len(sizes)) - 1
    return sizes[index - step if index >= step else min(index + step, len(sizes) - 1)]


def _is_image(spec: InputSpec) -> bool:
    return len(spec.shape) == 4 and spec.dtype.kind == "f" and "past" not in spec.name


def _size(name: str, case: Case) -> int:
    return dict(case.others).get(name, case.length)


def _shape(spec: InputSpec, case: Case) -> tuple[int, ...]:
    def length(axis: int, name: str) -> int:
        if spec.lengths is not None:
            return _size(name, case) if name in spec.lengths else case.batch
        if name == BATCH or (axis == 0 and name != LENGTH):
            return case.batch
        if _is_image(spec):
            return 3 if axis == 1 and not isinstance(spec.shape[3], int) else _IMAGE_SIDE
        return 0 if "past" in spec.name and "past" in name else case.length

    return tuple(dim if isinstance(dim, int) else length(axis, dim) for axis, dim in enumerate(spec.shape))


def _mask(spec: InputSpec, shape: tuple[int, ...], real: Array, real_tokens: _RealTokens) -> Array:
    wide = [dim for dim in spec.shape if dim != 1]
    if spec.padding is None:
        shown = real if shape == real.shape else np.ones(shape, bool)
    elif len(wide) > 1 and wide[-1] == wide[-2] and isinstance(wide[-1], str):  # a [query, key] mask
        shown = np.broadcast_to(np.tri(shape[-1], dtype=bool), shape)
    elif len(wide) == 2 or len(shape) == 2:
        shown = real_tokens(shape[0], int(np.prod(shape[1:]))).reshape(shape)
    else:
        shown = np.ones(shape, bool)
    padding = usual_padding(spec.name, spec.dtype) if spec.padding is None else spec.padding
    return np.where(shown, padding == 0, padding)


def _positions(shape: tuple[int, ...], real: Array, random: np.random.Generator) -> Array:
    """Draw positions of real tokens for each row, sorted so that they are valid as a span's start and end."""
    count = int(np.prod(shape[1:]))
    return np.sort([random.choice(np.flatnonzero(row), count) for row in real], axis=1).reshape(shape)


def _fractions(spec: InputSpec, shape: tuple[int, ...], random: np.random.Generator) -> Array:
    if spec.bounds is None:
        return random.standard_normal(shape) if spec.dtype.kind == "f" else np.zeros(shape)
    if spec.dtype.kind == "b":
        return np.asarray(random.integers(int(spec.bounds[0]), int(spec.bounds[1]), shape, endpoint=True))
    return np.asarray(random.uniform(*spec.bounds, shape))


def _real_tokens(padding: str, random: np.random.Generator, rows: int, length: int) -> Array:
    lengths = random.integers(1, length + 1, (rows, 1))
    lengths[0] = length if rows > 1 else max(1, length // 2)
    real = np.arange(length) < (lengths if padding else np.full_like(lengths, length))
    if padding == "holes":
        return random.permuted(real, axis=1)
    return real[:, ::-1] if padding == "left" else real
