"""Rewrite every linear layer in one form: MatMul and Add, on an input that keeps its leading axes."""

from __future__ import annotations

import onnx_ir as ir

from onnxpress.graph import dims
from onnxpress.graph.edit import (
    Builder,
    attribute,
    kind,
    made_by,
    operand,
    optional,
    replace,
    sole_reader,
    sort_and_prune,
    stored_tensor,
)
from onnxpress.graph.layers import Linear, add_linear, linear_at
from onnxpress.graph.shapes import Shapes


def plain_matmuls(model: ir.Model) -> int:
    shapes, build = Shapes(model), Builder(model)
    count = sum(
        _from_gemm(build, node) or _unflatten(build, shapes, node) or _unrepeat(build, shapes, node)
        for node in list(model.graph)
    )
    sort_and_prune(model)
    return count


def _from_gemm(build: Builder, node: ir.Node) -> bool:
    if kind(node) != "Gemm" or stored_tensor(node.inputs[1]) is None:
        return False
    if attribute(node, "transA", 0) or attribute(node, "alpha", 1.0) != 1 or attribute(node, "beta", 1.0) != 1:
        return False
    weight = build.op("Transpose", node.inputs[1], perm=[1, 0]) if attribute(node, "transB", 0) else operand(node, 1)
    replace(node.outputs[0], add_linear(build, operand(node, 0), weight, optional(node, 2)))
    return True


def _unflatten(build: Builder, shapes: Shapes, node: ir.Node) -> bool:
    # flatten(x) @ W == flatten(x @ W), and the flattening then cancels against the reshape that follows
    linear = linear_at(node)
    flatten = made_by(linear.input, "Reshape", "Flatten") if linear else None
    if linear is None or flatten is None:
        return False
    wide, flat, result = shapes.of(flatten.inputs[0]), shapes.of(linear.input), shapes.of(linear.output)
    if not wide or not flat or not result or len(flat) != 2 or len(wide) < 3:
        return False
    if wide[-1] != flat[-1]:
        return _unflatten_as_read(build, shapes, linear)
    target = dims.reshape_target(None, result)
    replace(
        linear.output,
        build.op("Reshape", add_linear(build, operand(flatten, 0), linear.weight, linear.bias), target),
    )
    return True


def _unflatten_as_read(build: Builder, shapes: Shapes, linear: Linear) -> bool:
    # (x @ W).view(*lead, -1) == x.view(*lead, -1) @ W, where the flattening joined the heads as well
    view = sole_reader(linear.output, "Reshape")
    wide, (height, width) = shapes.of(view.outputs[0]) if view else None, shapes.of(linear.weight) or ()
    if view is None or not wide or len(wide) < 3 or wide[-1] != width or not isinstance(height, int):
        return False
    lead = build.op("Slice", view.inputs[1], [0], [-1])
    x = build.op("Reshape", linear.input, build.op("Concat", lead, [height], axis=0))
    replace(view.outputs[0], add_linear(build, x, linear.weight, linear.bias))
    return True


def _unrepeat(build: Builder, shapes: Shapes, node: ir.Node) -> bool:
    # x @ table.repeat(batch, 1, 1).view(batch, heads, ...) == x @ table, with or without the last two axes swapped
    swap = made_by(node.inputs[1], "Transpose") if kind(node) == "MatMul" else None
    view = made_by(swap.inputs[0] if swap else node.inputs[1], "Reshape") if kind(node) == "MatMul" else None
    tile = made_by(view.inputs[0], "Tile") if view else None
    if view is None or tile is None or (swap and tuple(attribute(swap, "perm", ())) != (0, 1, 3, 2)):
        return False
    table, left = shapes.of(tile.inputs[0]) or (), shapes.of(node.inputs[0]) or ()
    if len(table) != 3 or len(left) != 4 or shapes.of(view.outputs[0]) != (left[0], *table):
        return False
    if (shapes.of(tile.outputs[0]) or ())[1:] != table[1:]:
        return False
    node.replace_input_with(1, build.op("Transpose", tile.inputs[0], perm=[0, 2, 1]) if swap else tile.inputs[0])
    return True
