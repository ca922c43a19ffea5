"""Decompose ONNX's standard Attention operator (opset 23), so that it is matched like any other attention."""

from __future__ import annotations

import math

import onnx_ir as ir

from onnxpress.graph.dims import Dim, Shape
from onnxpress.graph.edit import (
    Builder,
    attribute,
    is_used,
    kind,
    operand,
    optional,
)
from onnxpress.graph.shapes import Shapes
from onnxpress.rewrites.layouts import join_heads, split_heads
from onnxpress.rewrites.rewrite import replace_nodes

_MASK = 3
_UNDERSTOOD = {"is_causal", "scale", "q_num_heads", "kv_num_heads", "qk_matmul_output_mode"}
_NEUTRAL = {"softcap": 0, "softmax_precision": ir.DataType.FLOAT, "left_window_size": -1, "right_window_size": -1}


def spell_out_attention(model: ir.Model) -> int:
    """Decompose Attention nodes that have no cache, softcap or extra outputs. Return how many were decomposed."""
    nodes = [node for node in model.graph if kind(node) == "Attention" and _is_plain(node)]
    return replace_nodes(model, nodes, _spelled_out)


def _is_plain(node: ir.Node) -> bool:
    return (
        not any(node.inputs[_MASK + 1 :])
        and not any(map(is_used, node.outputs[1:]))
        and all(name in _UNDERSTOOD or attribute(node, name) == _NEUTRAL.get(name) for name in node.attributes)
    )


def _heads_and_size(shape: Shape, heads: int) -> tuple[Dim, Dim] | None:
    if len(shape) == 4:
        return shape[1], shape[3]
    return (heads, shape[2] // heads) if len(shape) == 3 and heads and isinstance(shape[2], int) else None


def _spelled_out(build: Builder, shapes: Shapes, node: ir.Node) -> ir.Value | None:
    query, key, value = (operand(node, index) for index in range(_MASK))
    query_shape, key_shape, value_shape = (shapes.of(item) or () for item in (query, key, value))
    found = [
        _heads_and_size(shape, attribute(node, name, 0)) or ()
        for shape, name in ((query_shape, "q_num_heads"), (key_shape, "kv_num_heads"), (value_shape, "kv_num_heads"))
    ]
    numbers = [number for pair in found for number in pair if isinstance(number, int)]
    mask = optional(node, _MASK)
    if len(numbers) < 6 or any(item.dtype != ir.DataType.FLOAT for item in (query, value)):
        return None
    # A mask that is shorter than the keys hides the rest, and does not broadcast.
    if mask is not None and (shapes.of(mask) or ())[-1:] != (key_shape[-2],):
        return None
    heads, size, shared_heads, _, _, value_size = numbers

    def by_head(item: ir.Value, count: int, width: int) -> ir.Value:
        if shapes.rank(item) == 3:
            item = split_heads(build, item, count, width)
        if count == heads:
            return item
        repeated = build.op("Expand", build.op("Unsqueeze", item, [2]), [1, 1, heads // count, 1, 1])
        return build.op("Reshape", repeated, [0, heads, -1, width])

    keys = build.op("Transpose", by_head(key, shared_heads, size), perm=[0, 1, 3, 2])
    scores = build.op("MatMul", by_head(query, heads, size), keys)
    scores = build.op("Mul", scores, float(attribute(node, "scale", 0) or 1 / math.sqrt(size)))
    if attribute(node, "is_causal", 0):
        rows, columns = (build.op("Range", 0, build.size(item, -2), 1) for item in (query, key))
        earlier = build.op("GreaterOrEqual", build.op("Unsqueeze", rows, [1]), columns)
        scores = build.op("Add", scores, build.op("Where", earlier, 0.0, -math.inf))
    if mask is not None:
        bias = build.op("Where", mask, 0.0, -math.inf) if mask.dtype == ir.DataType.BOOL else mask
        scores = build.op("Add", scores, bias)
    weights = build.op("Softmax", scores, axis=-1)
    weights = build.op("Where", build.op("IsNaN", weights), 0.0, weights)
    result = build.op("MatMul", weights, by_head(value, shared_heads, value_size))
    return result if len(query_shape) == 4 else join_heads(build, result, heads * value_size)
