"""Spread packed tokens out and attend in as few nodes as can be. In wasm a short text's time goes by their number."""

from __future__ import annotations

import functools

import onnx_ir as ir

from onnxpress.graph.edit import MICROSOFT, Builder
from onnxpress.rewrites.attention_node import Attention
from onnxpress.rewrites.lowering.dense_attention import masking_bias, ungrouped
from onnxpress.rewrites.lowering.projections import Columns, fill_one_source, projections


def fused_spread(build: Builder, attention: Attention, slots: ir.Value) -> ir.Value:
    """`slots` is [batch, columns], and the bias and the mask are already cut to those columns."""
    (query, key, value), projection_bias = projections(build, ungrouped(build, attention))
    places = build.op("Pad", build.op("Unsqueeze", slots, [2]), [0, 0, 1, 0, 0, 0])  # each as (0, slot)

    @functools.cache
    def spread(source: ir.Value) -> ir.Value:
        return build.op("GatherND", source, places)

    def cut(part: Columns) -> ir.Value:
        return Columns(spread(part.source), part.start, part.stop, part.width).cut(build)

    if attention.packed_queries and fill_one_source(query, key, value):
        widths = [part.stop - part.start for part in (query, key, value)]
        inputs = list(build.node("Split", spread(query.source), widths, outputs=3, axis=2))
    else:
        inputs = [cut(query) if attention.packed_queries else query.cut(build), cut(key), cut(value)]
    # As a bias, since WebGPU fails on a mask. MultiHeadAttention does not broadcast it over the queries.
    queries = build.op("Gather", build.op("Shape", slots if attention.packed_queries else inputs[0]), [1])
    bias = build.op("Expand", masking_bias(build, attention), build.op("Concat", queries, [1], axis=0))
    return build.op(
        f"{MICROSOFT}.MultiHeadAttention",
        *(*inputs, projection_bias, None, bias),
        num_heads=attention.heads,
        scale=attention.scale,
    )
