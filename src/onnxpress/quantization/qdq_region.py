"""Find the QDQ region: the part of a convolutional network that can stay in int8 between convolutions."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass

import onnx_ir as ir

from onnxpress.graph.edit import attribute, constant, integers, kind, operand, operands, optional, scalar, sole_reader
from onnxpress.graph.shapes import Shapes

# ONNX Runtime has an integer kernel for each of these.
_ARITHMETIC = ("Add", "Mul", "Concat", "Sigmoid", "LeakyRelu", "AveragePool", "GlobalAveragePool")
# These only pick among their input's values, so quantized values pass through them as they are.
_PICKING = ("MaxPool", "Resize", "Slice", "Split")


@dataclass(frozen=True)
class QdqStep:
    """One operator in the region, with any Relu or Clip after it that quantizing its result can replace."""

    node: ir.Node
    inputs: tuple[ir.Value, ...]  # the node's leading inputs, which are quantized
    clamps: tuple[ir.Node, ...] = ()
    ceiling: float = math.inf  # the clamps leave values from 0 to this unchanged

    @property
    def outputs(self) -> tuple[ir.Value, ...]:
        return tuple((self.clamps[-1] if self.clamps else self.node).outputs)

    @property
    def keeps_range(self) -> bool:
        return kind(self.node) in _PICKING


def find_qdq_region(model: ir.Model, convolutions: Collection[ir.Node]) -> list[QdqStep]:
    """Return `convolutions` and the operators between them that can run on quantized values, in graph order."""
    shapes = Shapes(model)
    needed = {operand(node, 0) for node in convolutions}
    quantized, possible = set(needed), []
    for node in model.graph:
        inputs = (operand(node, 0),) if node in convolutions else _quantized_inputs(node, shapes)
        if inputs and quantized.issuperset(inputs):
            possible.append(QdqStep(node, inputs) if kind(node) in _PICKING else _with_clamps(node, inputs))
            quantized.update(possible[-1].outputs)
    # An operator that leads to no further convolution stays in float, which saves one rounding.
    steps = []
    for step in reversed(possible):
        if step.node in convolutions or needed.intersection(step.outputs):
            steps.append(step)
            needed.update(step.inputs)
    return steps[::-1]


def is_global_pool(node: ir.Node, shapes: Shapes) -> bool:
    if kind(node) != "ReduceMean" or not attribute(node, "keepdims", 1):
        return kind(node) == "GlobalAveragePool"
    rank, axes = shapes.rank(node.inputs[0]) or 0, integers(node, 1, "axes") or []
    return rank > 2 and sorted(axis % rank for axis in axes) == list(range(2, rank))


def ceiling_of(node: ir.Node) -> float | None:
    """Return the upper bound of a Relu, which is infinity, or of a Clip from zero. Return None for other nodes."""
    if kind(node) == "Clip" and scalar(optional(node, 1)) == 0:
        top = math.inf if optional(node, 2) is None else scalar(node.inputs[2])
        return top if top is not None and top > 0 else None
    return math.inf if kind(node) == "Relu" else None


def _quantized_inputs(node: ir.Node, shapes: Shapes) -> tuple[ir.Value, ...]:
    if kind(node) == "Resize" and attribute(node, "mode", "nearest") != "nearest":
        return ()
    if attribute(node, "coordinate_transformation_mode") == "tf_crop_and_resize":  # it adds an extrapolation value
        return ()
    if kind(node) == "MaxPool" and len(node.outputs) > 1:
        return ()
    # The integer kernel knows no dilations, and counts a window that overhangs the padding in its own way.
    if kind(node) == "AveragePool" and ("dilations" in node.attributes or attribute(node, "ceil_mode", 0)):
        return ()
    if kind(node) in _PICKING or is_global_pool(node, shapes):
        return (operand(node, 0),)
    return tuple(operands(node)) if kind(node) in _ARITHMETIC else ()


def _with_clamps(node: ir.Node, inputs: tuple[ir.Value, ...]) -> QdqStep:
    first = sole_reader(node.outputs[0])
    if first is None or first.graph is not node.graph or (ceiling := ceiling_of(first)) is None:
        return QdqStep(node, inputs)
    # Cross-layer equalization turns a Clip into a Relu and a ceiling for each channel.
    second = sole_reader(first.outputs[0], "Min")
    tops = constant(second.inputs[1]) if second and second.graph is node.graph and len(second.inputs) == 2 else None
    if second is None or tops is None or (tops <= 0).any():
        return QdqStep(node, inputs, (first,), ceiling)
    return QdqStep(node, inputs, (first, second), min(ceiling, float(tops.min())))
