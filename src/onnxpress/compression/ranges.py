"""Find the range with the least error for each value in the QDQ region, in constant memory."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxpress.compression.workbench import Workbench
from onnxpress.graph.edit import GELU, attribute, kind, made_by, other_operand, sole_reader
from onnxpress.quantization.plan import Range
from onnxpress.quantization.qdq_region import QdqStep
from onnxpress.runtime.tensors import Array, Tensors

_ENDS = np.geomspace(0.25, 1, 25)  # candidate ends of a range, as shares of the most extreme value
# Clipping error gets this weight, since it does not average out over an image as rounding error does.
_CAUTION = 5.0
_PEAKS, _ROOM = 8, 1.5  # a range's headroom is 1.5 times the relative spread of the 8 largest sample peaks
_NARROWEST = 1e-12
_FLOORS = {"HardSwish": -3.0, GELU: -5.0, "Sigmoid": -12.0}  # below this input, each gives about 0

Seen = dict[str, Array]  # one sample's values, by name


def watch_qdq_region(
    graph: ir.Model, steps: Sequence[QdqStep], bench: Workbench, feeds: Iterable[Tensors]
) -> Iterator[Seen]:
    names = list(dict.fromkeys(value.name or "" for step in steps for value in (*step.inputs, *step.outputs)))
    return (dict(zip(names, values, strict=True)) for values in bench.watch(graph, names, feeds))


def what_matters(steps: Sequence[QdqStep], seen: Seen) -> Seen:
    """Return each value as [channels, positions], clipped where later operators ignore it, as Relu does below zero."""
    result = dict(seen)
    for step in steps:
        if (floor := _floor(step.outputs[0])) > -math.inf:
            name = step.outputs[0].name or ""
            result[name] = np.maximum(seen[name], floor)
        names = [value.name or "" for value in step.inputs]
        alone = [sole_reader(value) is step.node for value in step.inputs]
        if kind(step.node) == "MaxPool" and alone[0]:
            result[names[0]] = seen[step.outputs[0].name or ""]
        elif kind(step.node) == "Add" and step.clamps and seen[names[0]].shape == seen[names[1]].shape:
            for own, other in (pair for pair, flag in zip((names, names[::-1]), alone, strict=True) if flag):
                result[own] = np.maximum(seen[own], np.minimum(-seen[other], 0))  # relu(a + b) == 0 for any a < -b
    return {name: array.swapaxes(0, 1).reshape(array.shape[1], -1) for name, array in result.items() if array.size}


def _floor(value: ir.Value) -> float:
    """Return the input below which the activation function that reads `value` gives about 0, or -inf if unknown."""
    readers = {kind(node): node for node in value.consumers()}
    if value.is_graph_output() or len(readers) < len(value.consumers()):
        return -math.inf
    if (product := readers.pop("Mul", None)) is not None:  # value * gate(value)
        gate = made_by(other_operand(product, value), "Sigmoid", "HardSigmoid")
        if gate is None or gate not in readers.values():
            return -math.inf
    if len(readers) != 1:
        return -math.inf
    ((name, node),) = readers.items()
    if name == "HardSigmoid" and (slope := attribute(node, "alpha", 0.2)) > 0:
        return min(-float(attribute(node, "beta", 0.5) / slope), 0)
    return _FLOORS.get(name, -math.inf)


@dataclass(frozen=True)
class Extremes:
    """Each channel's minimum and maximum, over the even and the odd samples: [2, channels]. Both include zero."""

    low: Array
    high: Array

    @classmethod
    def of(cls, values: Array, sample: int, earlier: Extremes | None) -> Extremes:
        low, high = np.array([earlier.low, earlier.high]) if earlier else np.zeros((2, 2, len(values)), np.float32)
        low[sample % 2] = np.minimum(low[sample % 2], values.min(1))
        high[sample % 2] = np.maximum(high[sample % 2], values.max(1))
        return cls(low, high)


class RangeFinder:
    """Adds up the error that clipping at each possible end would cause. The extremes come from an earlier pass."""

    def __init__(self, extremes: Extremes, ceiling: float = math.inf) -> None:
        self._ends = [_ENDS * float(reach) for reach in (-extremes.low.min(), extremes.high.max())]
        self._ceiling = max(ceiling, float(extremes.high.max()))  # equalization may have raised some channels' ceilings
        self._clipping = np.zeros((2, len(_ENDS)))
        self._rounded = 0
        self._peaks: list[float] = []  # the largest few of the samples' peak magnitudes

    def add(self, values: Array) -> None:
        self._rounded += int(np.count_nonzero(values != 0))
        self._peaks = sorted([*self._peaks, float(max(values.max(), -values.min()))])[-_PEAKS:]
        for sign, ends, errors in zip((-1, 1), self._ends, self._clipping, strict=True):
            if ends[0]:
                far = np.abs(values[values > float(ends[0]) if sign > 0 else values < -float(ends[0])])
                for index, end in enumerate(ends.tolist()):
                    far = far[far > end]
                    errors[index] += np.square(far - end).sum(dtype=np.float64)

    def result(self) -> Range:
        (lows, highs), (below, above) = self._ends, self._clipping
        rounding = self._rounded * ((lows[:, None] + highs) / 255) ** 2 / 12
        low, high = np.unravel_index((rounding + _CAUTION * (below[:, None] + above)).argmin(), rounding.shape)
        # Add headroom unless many samples peak at the same value, since the next input may exceed them all.
        room = 1 + _ROOM * (1 - self._peaks[0] / self._peaks[-1]) if self._peaks[-1] else 1
        scale = max(lows[low] * room + min(highs[high] * room, self._ceiling), _NARROWEST) / 255
        return Range(float(np.float32(scale)), round(float(lows[low] * room / scale)))
