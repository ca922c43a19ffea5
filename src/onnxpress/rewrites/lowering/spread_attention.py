"""Lower attention over packed tokens without a loop: pad them again, minus all-padding columns, attend, and repack."""

from __future__ import annotations

import dataclasses
import functools

import onnx_ir as ir

from onnxpress.graph.edit import Builder
from onnxpress.graph.shapes import Shapes
from onnxpress.rewrites.attention_node import Attention
from onnxpress.rewrites.lowering.dense_attention import Projections, cut_apart, masking_bias, plain_attention


def spread_attention(
    build: Builder, attention: Attention, shapes: Shapes, fused: Projections | None = None
) -> ir.Value:
    """Unpack, attend and repack. Every layer builds the same column-finding nodes, which are merged afterwards."""
    packing = attention.packing
    assert packing is not None
    occupied = build.reduce("ReduceMax", build.cast(packing.kept, ir.DataType.INT64), 0, keep=False)
    columns = build.op("Reshape", build.op("NonZero", occupied), [-1])
    slots = build.op("Gather", packing.slots, columns, axis=1)

    def spread(value: ir.Value) -> ir.Value:
        return build.op("Gather", build.op("Squeeze", value, [0]), slots)

    bias = attention.bias
    for axis in (2, 3) if attention.packed_queries else (3,):
        if bias is not None and (shapes.of(attention.bias) or (0,) * 4)[axis] != 1:
            bias = build.op("Gather", bias, columns, axis=axis)
    masked = dataclasses.replace(attention, bias=bias, real=build.op("Gather", attention.real, columns, axis=1))
    if fused:
        result = _fused_spread(build, masked, fused, slots)
    else:
        query = spread(attention.query) if attention.packed_queries else attention.query
        dense = dataclasses.replace(masked, query=query, key=spread(attention.key), value=spread(attention.value))
        result = plain_attention(build, dense)
    if not attention.packed_queries:
        return result
    rows, positions = (build.op("Gather", packing.places, [which], axis=2) for which in (0, 1))
    column_numbers = build.op("Gather", build.op("CumSum", occupied, 0, exclusive=1), positions)
    return build.op("GatherND", result, build.op("Concat", rows, column_numbers, axis=2))


def _fused_spread(build: Builder, attention: Attention, projected: Projections, slots: ir.Value) -> ir.Value:
    """Unpack and attend in as few nodes as possible, since in wasm a short text's time depends on their number.

    `slots` is [batch, columns], and the bias and the mask are already cut to those columns.
    """
    query, key, value = projected.parts
    places = build.op("Pad", build.op("Unsqueeze", slots, [2]), [0, 0, 1, 0, 0, 0])  # each as (0, slot)

    @functools.cache
    def spread(source: ir.Value) -> ir.Value:
        return build.op("GatherND", source, places)

    unpacked = [dataclasses.replace(part, source=spread(part.source)) for part in (query, key, value)]
    inputs = cut_apart(build, unpacked if attention.packed_queries else [query, *unpacked[1:]])
    # Mask through the bias, since WebGPU fails on a mask input. MultiHeadAttention does not broadcast over queries.
    queries = build.sizes(slots if attention.packed_queries else inputs[0], 1)
    bias = build.op("Expand", masking_bias(build, attention), build.op("Concat", queries, [1], axis=0))
    return projected.attend(build, inputs, bias)
