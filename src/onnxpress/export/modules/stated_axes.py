"""Read the free axes from --dynamic-axes, and check them by running the module."""

from __future__ import annotations

from collections.abc import Collection, Mapping

from onnxpress.errors import OnnxpressError
from onnxpress.export.modules.free_axes import FreeAxes, Group, infer_axes
from onnxpress.export.modules.probing import Axis, Probe


def stated_axes(probe: Probe, stated: Mapping[str, Mapping[int, str | None]], ignored: Collection[str]) -> FreeAxes:
    """Group the stated axes by name, and check each group. Unnamed axes are grouped as `infer_axes` would.

    Outputs and unread inputs are `ignored`, since a mapping written for torch.onnx.export lists them too.
    """
    inferred = infer_axes(probe)
    found = {axis: name for name, group in inferred.groups.items() for axis in group}
    groups: dict[str, Group] = {}
    for name, axes in stated.items():
        for number, label in axes.items() if name not in ignored else ():
            axis = _existing(probe, name, number)
            label = label or found.get(axis) or f"{name}_{axis[1]}"
            groups[label] = (*groups.get(label, ()), axis)
    for label, group in groups.items():
        _check(probe, label, group)
    batch = inferred.groups.get(inferred.batch or "", ())
    return FreeAxes(groups, next((label for label, group in groups.items() if set(group) & set(batch)), None))


def _existing(probe: Probe, name: str, number: int) -> Axis:
    if name not in probe.feed:
        raise OnnxpressError(f"--dynamic-axes names {name}, and the inputs are {', '.join(probe.feed)}.")
    rank = probe.feed[name].ndim
    if not -rank <= number < rank:
        raise OnnxpressError(f"--dynamic-axes names axis {number} of {name}, which has {rank}. They count from 0.")
    return name, number % rank


def _check(probe: Probe, label: str, group: Group) -> None:
    listed = " and ".join(f"axis {axis} of {name}" for name, axis in group)
    if len({probe.size(axis) for axis in group}) > 1:
        raise OnnxpressError(f"{listed} are all called {label}, but differ in the example. Give them different names.")
    size = probe.size(group[0])
    others = [other for other in (size + 1, size - 1, 2 * size) if other > 1]
    if not any(probe.resized(group, other).works() for other in others):
        raise OnnxpressError(
            f"--dynamic-axes frees {listed} as {label}, but the module takes it only at {size}. At {others[0]}, "
            f"{probe.resized(group, others[0]).failure()}. Leave it out, or name every axis that changes with it."
        )
