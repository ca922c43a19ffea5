"""Fuse layer norm and RMS norm where an exporter decomposed them."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxpress.graph.edit import (
    RMS_NORM,
    Builder,
    attribute,
    integers,
    kind,
    made_by,
    operand,
    other_operand,
    replace,
    scalar,
    sole_reader,
)
from onnxpress.graph.layers import following_vector
from onnxpress.graph.shapes import Shapes
from onnxpress.rewrites.rewrite import Context, Outcome, Rewrite

LAYER_NORM_OPSET = 17


def fuse_norms(model: ir.Model, context: Context) -> Outcome:
    shapes, build = Shapes(model), Builder(model)
    # Go in reverse, so that each norm still has the input that `shapes` knows.
    return Outcome(sum(_fuse(build, shapes, node) for node in reversed(list(model.graph))))


def _fuse(build: Builder, shapes: Shapes, mean: ir.Node) -> bool:
    # rms(x) = x / sqrt(mean(x * x) + epsilon) * gain;  layer_norm(x) = rms(x - mean(x)) + bias
    x = _squared(operand(mean, 0)) if _is_last_axis_mean(mean, shapes) else None
    add = sole_reader(mean.outputs[0], "Add") if x else None
    if x is None or add is None or x.dtype != ir.DataType.FLOAT:
        return False
    epsilon, result = scalar(other_operand(add, mean.outputs[0])), _divided_by_root(x, add.outputs[0])
    width = (shapes.of(x) or (None,))[-1]
    if epsilon is None or result is None or not isinstance(width, int):
        return False
    gain, result = following_vector(result, width, "Mul")
    gain = gain or build.constant(np.ones(width, np.float32))
    centring = made_by(x, "Sub")
    centre = made_by(centring.inputs[1], "ReduceMean") if centring else None
    centred = centring and centre and _is_last_axis_mean(centre, shapes) and centre.inputs[0] is centring.inputs[0]
    if centring and centred and build.opset >= LAYER_NORM_OPSET:
        bias, result = following_vector(result, width, "Add")
        replace(result, build.op("LayerNormalization", centring.inputs[0], gain, bias, axis=-1, epsilon=epsilon))
    else:
        replace(result, build.op(RMS_NORM, x, gain, epsilon=epsilon))
    return True


def _is_last_axis_mean(node: ir.Node, shapes: Shapes) -> bool:
    if kind(node) != "ReduceMean" or not attribute(node, "keepdims", 1):
        return False
    return integers(node, 1, "axes") in ([-1], [(shapes.rank(node.inputs[0]) or 0) - 1])


def _squared(value: ir.Value) -> ir.Value | None:
    node = made_by(value, "Pow", "Mul")
    if node is None:
        return None
    is_square = scalar(node.inputs[1]) == 2 if kind(node) == "Pow" else node.inputs[0] is node.inputs[1]
    return node.inputs[0] if is_square else None


def _divided_by_root(x: ir.Value, variance: ir.Value) -> ir.Value | None:
    root = sole_reader(variance, "Sqrt")
    step = sole_reader(root.outputs[0], "Div", "Reciprocal") if root else None
    if step is None:
        return None
    if kind(step) == "Div" and step.inputs[0] is x:
        return step.outputs[0]
    inverts = kind(step) == "Reciprocal" or scalar(step.inputs[0]) == 1
    multiply = sole_reader(step.outputs[0], "Mul") if inverts else None
    return multiply.outputs[0] if multiply and other_operand(multiply, step.outputs[0]) is x else None


REWRITE = Rewrite("norms", "decomposed norms", fuse_norms)
