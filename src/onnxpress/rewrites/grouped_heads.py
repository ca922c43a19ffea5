"""Grouped-query attention (Ainslie et al., arXiv 2305.13245): stop copying keys and values for each query head."""

from __future__ import annotations

import dataclasses

import onnx_ir as ir

from onnxpress.graph.edit import (
    ATTENTION,
    RESHAPES,
    Builder,
    kind,
    made_by,
    operand,
)
from onnxpress.graph.shapes import Shapes
from onnxpress.rewrites.attention_node import attention_at
from onnxpress.rewrites.cleanup import clean
from onnxpress.rewrites.cleanup.views import follow_axes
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
    # The views must bring the length to axis 1 and join the heads, with no other change of order.
    axes = follow_axes(copied, views[::-1], shapes)
    if axes is None or joined[:2] != (copied[0], copied[3]):
        return None
    order = [(_LENGTH_SECOND.index(place[0]), place) for axis in axes for place, _ in axis]
    return (operand(expand, 0), shared) if order == sorted(order) else None


REWRITE = Rewrite("grouped_heads", "grouped heads", group_heads)
