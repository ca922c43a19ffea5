"""Fuse rotary position embeddings (Su et al., arXiv 2104.09864): x * cos + concat(-x[half:], x[:half]) * sin."""

from __future__ import annotations

import functools

import onnx_ir as ir

from onnxpress.graph.edit import (
    ROTARY,
    Builder,
    attribute,
    integers,
    made_by,
    operand,
    operands,
    plain_slice,
    replace,
    scalar,
    sort_and_prune,
)
from onnxpress.graph.shapes import Shapes
from onnxpress.rewrites.cleanup import clean
from onnxpress.rewrites.layouts import join_heads, split_heads
from onnxpress.rewrites.rewrite import Context, Outcome, Rewrite


def fuse_rotary(model: ir.Model, context: Context) -> Outcome:
    shapes, build = Shapes(model), Builder(model)
    op = functools.cache(build.op)  # all layers share the same cos and sin tables
    found = [(node.outputs[0], match) for node in model.graph if (match := _match(node, shapes))]
    for old, (x, cos, sin) in reversed(found):
        _, heads, _, size = shapes.of(x) or ()
        assert isinstance(heads, int) and isinstance(size, int)
        halves = [op("Slice", op("Squeeze", table, (1,)), (0,), (size // 2,), (2,)) for table in (cos, sin)]
        turned = build.op(ROTARY, join_heads(build, x, heads * size), *halves, heads=heads, size=size)
        replace(old, split_heads(build, turned, heads, size))
    sort_and_prune(model)
    if found:
        clean(model, context)  # the views above cancel against those that split and join the heads
    return Outcome(len(found))


def _match(node: ir.Node, shapes: Shapes) -> tuple[ir.Value, ir.Value, ir.Value] | None:
    """Match a rotation. Return x [batch, heads, length, size], and cos and sin [batch or 1, 1, length, size]."""
    terms = [made_by(value, "Mul") for value in node.inputs] if made_by(node.outputs[0], "Add") else []
    shape = shapes.of(node.outputs[0]) or ()
    if not terms or len(shape) != 4 or node.outputs[0].dtype != ir.DataType.FLOAT:
        return None
    (batch, heads, length, size), (first, second) = shape, terms
    if first is None or second is None or not isinstance(heads, int) or not isinstance(size, int) or size % 2:
        return None
    for (x, cos), (swapped, sin) in (
        (operands(straight)[::a], operands(crossed)[::b])
        for straight, crossed in ((first, second), (second, first))
        for a in (1, -1)
        for b in (1, -1)
    ):
        tables_fit = shapes.of(cos) == shapes.of(sin) in ((batch, 1, length, size), (1, 1, length, size))
        if tables_fit and shapes.of(x) == shape and _is_swapped(swapped, x, size) and all(map(_repeats, (cos, sin))):
            return x, cos, sin
    return None


def _is_swapped(value: ir.Value, x: ir.Value, size: int) -> bool:
    def columns(part: ir.Value | None) -> range | None:
        node = made_by(part, "Slice")
        cut = plain_slice(node) if node and node.inputs[0] is x else None
        return range(size)[cut[1]] if cut and cut[0] in (3, -1) else None

    pair = made_by(value, "Concat")
    negated = made_by(pair.inputs[0], "Neg") if pair and len(pair.inputs) == 2 else None
    if pair is None or negated is None or attribute(pair, "axis") not in (3, -1):
        return False
    return (columns(pair.inputs[1]), columns(negated.inputs[0])) == (range(size // 2), range(size // 2, size))


def _repeats(table: ir.Value) -> bool:
    """Whether the two halves of `table`'s last axis are equal, as the fused kernels assume."""
    if pair := made_by(table, "Concat"):
        on_last = attribute(pair, "axis") in (-1, len(pair.outputs[0].shape or ()) - 1)
        return on_last and len(pair.inputs) == 2 and pair.inputs[0] is pair.inputs[1]
    node = made_by(table, "Cos", "Sin", "Cast", "Unsqueeze", "Mul")
    if node is None or (node.op_type == "Mul" and scalar(node.inputs[1]) is None):
        return False
    keeps_last = node.op_type != "Unsqueeze" or set(integers(node, 1, "axes") or [-1]) <= {0, 1}
    return keeps_last and _repeats(operand(node, 0))


REWRITE = Rewrite("rotary", "rotary embeddings", fuse_rotary)
