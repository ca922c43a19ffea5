"""Grouped-query attention (Ainslie et al., arXiv 2305.13245): stop copying keys and values for each query head."""

from __future__ import annotations

import dataclasses
import math

import numpy as np
import onnx_ir as ir

from onnxpress.graph.dims import Dim, Shape
from onnxpress.graph.edit import (
    ATTENTION,
    RESHAPES,
    Builder,
    attribute,
    kind,
    made_by,
    operand,
)
from onnxpress.graph.shapes import Shapes
from onnxpress.rewrites.attention_node import attention_at
from onnxpress.rewrites.cleanup import clean
from onnxpress.rewrites.layouts import join_heads
from onnxpress.rewrites.rewrite import Context, Outcome, Rewrite, replace_nodes

_LENGTH_SECOND = (0, 3, 1, 2, 4)  # transposes [batch, key heads, copies, length, size]


def group_heads(model: ir.Model, context: Context) -> Outcome:
    count = replace_nodes(model, [node for node in model.graph if kind(node) == ATTENTION], _grouped)
    if count:
        clean(model, context)
    return Outcome(count)


def _grouped(build: Builder, shapes: Shapes, node: ir.Node) -> ir.Value | None:
    attention = attention_at(node)
    key, value = (_before_copying(item, attention.heads, shapes) for item in (attention.key, attention.value))
    if key is None or value is None or key[1] != value[1]:
        return None
    return dataclasses.replace(
        attention,
        key=join_heads(build, key[0], key[1] * attention.size, _LENGTH_SECOND),
        value=join_heads(build, value[0], key[1] * attention.value_size, _LENGTH_SECOND),
        group=attention.heads // key[1],
    ).add_to(build)


def _before_copying(value: ir.Value, heads: int, shapes: Shapes) -> tuple[ir.Value, int] | None:
    """Return the [batch, key heads, 1, length, size] tensor that `value` repeats, and its number of heads."""
    views, joined = [], shapes.of(value)
    while view := made_by(value, *RESHAPES, "Transpose"):
        views.append(view)
        value = operand(view, 0)
    expand = made_by(value, "Expand", "Tile")
    source, copied = (shapes.of(expand.inputs[0]) if expand else None) or (), shapes.of(value) or ()
    if expand is None or joined is None or len(source) != 5 or not isinstance(shared := source[1], int):
        return None
    if source[2] != 1 or heads % shared or copied != (*source[:2], heads // shared, *source[3:]):
        return None
    # Check the reshapes and transposes by running them on numbered elements, with a small size for each dynamic axis.
    lengths: dict[str, int] = {}
    numbers = np.arange(math.prod(_sized(copied, lengths))).reshape(_sized(copied, lengths))
    wanted = numbers.transpose(_LENGTH_SECOND).reshape(len(numbers), numbers.shape[3], -1)
    for view in reversed(views):
        shape = _sized(shapes.of(view.outputs[0]) or (), lengths)
        if math.prod(shape) != numbers.size:
            return None
        numbers = numbers.transpose(attribute(view, "perm")) if kind(view) == "Transpose" else numbers.reshape(shape)
    return (operand(expand, 0), shared) if np.array_equal(numbers, wanted) else None


def _sized(shape: Shape, lengths: dict[str, int]) -> list[int]:
    def size(dim: Dim) -> int:
        if isinstance(dim, int):
            return dim
        return dim.factor * math.prod(lengths.setdefault(name, len(lengths) + 2) for name in dim.names)

    return [size(dim) for dim in shape]


REWRITE = Rewrite("grouped_heads", "grouped heads", group_heads)
