"""Attention over packed tokens without a loop: spread them over the columns that hold any, attend, and pack again."""

from __future__ import annotations

import dataclasses

import onnx_ir as ir

from onnxpress.graph.edit import Builder
from onnxpress.graph.shapes import Shapes
from onnxpress.rewrites.attention_node import Attention
from onnxpress.rewrites.lowering.dense_attention import plain_attention
from onnxpress.rewrites.lowering.fused_spread import fused_spread


def spread_attention(build: Builder, attention: Attention, shapes: Shapes, fused: bool = False) -> ir.Value:
    """The nodes that find the columns are the same for every layer, and are merged afterwards."""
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
        result = fused_spread(build, masked, slots)
    else:
        query = spread(attention.query) if attention.packed_queries else attention.query
        dense = dataclasses.replace(masked, query=query, key=spread(attention.key), value=spread(attention.value))
        result = plain_attention(build, dense)
    if not attention.packed_queries:
        return result
    rows, positions = (build.op("Gather", packing.places, [which], axis=2) for which in (0, 1))
    column_numbers = build.op("Gather", build.op("CumSum", occupied, 0, exclusive=1), positions)
    return build.op("GatherND", result, build.op("Concat", rows, column_numbers, axis=2))
