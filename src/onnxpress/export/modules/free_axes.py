"""Find which axes of a module's inputs may change, and which of those must change together.

One example cannot show it: a batch of 1 broadcasts, and two lengths may be equal by chance. So the module is run at
other sizes.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from onnxpress.export.modules.probing import Axis, Probe
from onnxpress.graph.ports import BATCH, LENGTH, TEXT_INPUTS
from onnxpress.runtime.padding import is_mask
from onnxpress.runtime.tensors import Tensors

_MOST_SUBSETS = 64

Group = tuple[Axis, ...]  # axes that are always equally long


@dataclass(frozen=True)
class FreeAxes:
    groups: dict[str, Group]  # by name
    batch: str | None
    notes: tuple[str, ...] = ()


def infer_axes(probe: Probe) -> FreeAxes:
    ones = _batch_of_one(probe)
    probe = probe.resized(ones, 3) if ones else probe
    leading = _leading_axis(probe, ones)
    by_size: dict[tuple[bool, int], list[Axis]] = {}
    for name, array in probe.feed.items():
        # An image model is trained for one size, even if it runs on others.
        is_image = array.ndim >= 4 and array.dtype.kind == "f" and not is_mask(name)
        for axis in range(1 if is_image else array.ndim):
            if array.shape[axis] > 1:
                by_size.setdefault(((name, axis) not in ones, array.shape[axis]), []).append((name, axis))
    groups = [group for axes in by_size.values() for group in _free_groups(probe, _tied(axes, probe.feed), leading)]
    batch = next((group for group in groups if leading in group), None)
    # A mask's length is the main one, since it is the one that gets padded.
    lengths = sorted((group for group in groups if group != batch), key=lambda group: not _has_mask(group))
    named = {BATCH: batch} if batch else {}
    for group in lengths:
        is_main = LENGTH not in named and (any(axis for _, axis in group) or len(probe.feed[group[0][0]].shape) > 1)
        named[LENGTH if is_main else f"{group[0][0]}_{group[0][1]}"] = group
    return FreeAxes(named, BATCH if batch else None, tuple(_surprises(probe, groups, leading)))


def _batch_of_one(probe: Probe) -> Group:
    """Find the largest set of axes of length 1 that can grow together. With fewer, the rest would just broadcast."""
    ones = [(name, array.shape.index(1)) for name, array in probe.feed.items() if 1 in array.shape[:2]]
    tables = [name for name, array in probe.feed.items() if array.ndim > 1]
    if not any(axis == 0 for _, axis in ones) and len(ones) < len(tables):
        return ()
    subsets = (part for count in range(len(ones), 0, -1) for part in itertools.combinations(ones, count))
    whole = (part for part in itertools.islice(subsets, _MOST_SUBSETS) if not all(is_mask(name) for name, _ in part))
    return next((part for part in whole if probe.resized(part, 3).works()), ())


def _leading_axis(probe: Probe, ones: Group) -> Axis:
    """Pick one input axis as the batch axis. A padding mask is batch-first even if other inputs are length-first."""
    masks = [(name, 0) for name, array in probe.feed.items() if is_mask(name) and len(set(array.shape)) == 2]
    return [*ones, *masks, *((name, 0) for name, array in probe.feed.items() if array.ndim), ("", 0)][0]


def _tied(axes: Sequence[Axis], feed: Tensors) -> list[Group]:
    """Group each mask's axes with its input's. Probing cannot: Transformers silently resizes a wrong-sized mask."""
    ties: dict[Axis, list[Axis]] = {}
    for name, axis in axes:
        owner = _owner(name, feed)
        ties.setdefault((owner, axis) if (owner, axis) in axes else (name, axis), []).append((name, axis))
    return [tuple(tie) for tie in ties.values()]


def _owner(name: str, feed: Tensors) -> str:
    """Find the input that the mask `name` belongs to: of those with its shape, the closest in name, then in order."""
    if name in TEXT_INPUTS and TEXT_INPUTS[0] in feed:
        return TEXT_INPUTS[0]
    if not is_mask(name):
        return name
    order = list(feed)

    def likeness(other: str) -> tuple[int, bool, int]:
        shared = set(name.split("_")) & set(other.split("_"))
        distance = order.index(name) - order.index(other)
        return len(shared), distance > 0, -abs(distance)

    alike = [other for other in order if not is_mask(other) and feed[other].shape[:2] == feed[name].shape]
    return max(alike, key=likeness, default=name)


def _free_groups(probe: Probe, ties: list[Group], leading: Axis) -> list[Group]:
    """Split equally long axes into the smallest groups that can change on their own."""
    size, groups = probe.size(ties[0][0]), _independent(probe, ties)
    rest = [tie for tie in ties if not any(tie[0] in group for group in groups)]
    for group in reversed(_unions(rest)):
        if size > 3 and (shorter := probe.resized(group, size - 1)).works():  # the example is at the maximum length
            return groups + (_independent(shorter, [tie for tie in rest if tie[0] in group]) or [group])
        if leading in group and probe.resized(group, size + 1).works():  # the example is at the minimum batch size
            return [*groups, group]
    return groups


def _independent(probe: Probe, ties: list[Group]) -> list[Group]:
    """Find the groups that can both shrink and grow. Both are tried, since a gather or a slice may tolerate one."""
    size, groups = probe.size(ties[0][0]), list[Group]()
    for group in _unions(ties):
        is_new = not any(axis in other for other in groups for axis in group)
        if is_new and all(probe.resized(group, size + step).works() for step in (-1, 1)):
            groups.append(group)
    return groups


def _unions(ties: list[Group]) -> list[Group]:
    """Return unions of `ties`, smallest first. Their number is capped, but those of one axis index are all kept."""
    subsets = (part for count in range(1, len(ties) + 1) for part in itertools.combinations(ties, count))
    by_place = [tuple(tie for tie in ties if tie[0][1] == place) for place in sorted({tie[0][1] for tie in ties})]
    parts = dict.fromkeys([*itertools.islice(subsets, _MOST_SUBSETS), *by_place, tuple(ties)])
    return sorted((tuple(axis for tie in part for axis in tie) for part in parts if part), key=len)


def _has_mask(group: Group) -> bool:
    return any(is_mask(name) for name, _ in group)


def _surprises(probe: Probe, groups: Sequence[Group], leading: Axis) -> Iterator[str]:
    """Yield a note if the batch axis or the token axis turned out to be fixed."""
    free = {axis for group in groups for axis in group}
    rows = [(name, 1) for name, array in probe.feed.items() if array.ndim == 2 and name in TEXT_INPUTS[:1]]
    rows += [(name, 1) for name, array in probe.feed.items() if array.ndim == 2 and is_mask(name)]
    for axis in [leading, *rows[:1]] if leading[0] else []:
        if axis not in free:
            size = probe.size(axis)
            alike = [(name, axis[1]) for name, array in probe.feed.items() if array.shape[axis[1] :][:1] == (size,)]
            other = size - 1 if size > 2 else 3
            why = probe.resized(alike, other).failure()
            yield f"Axis {axis[1]} of {axis[0]} is fixed at {size}." + (f" At {other}, {why}" if why else "")
