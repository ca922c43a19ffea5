"""Attention over packed tokens, one sequence at a time: no padding is computed, and no mask is needed."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxpress.graph.edit import MICROSOFT, Builder
from onnxpress.graph.shapes import Shapes
from onnxpress.rewrites.attention_node import Attention, Packing
from onnxpress.rewrites.lowering.dense_attention import Columns, fill_one_source, projections, ungrouped

INT64 = ir.DataType.INT64
_GROUPED_MULTIPLE = 8  # of the head sizes that GroupQueryAttention takes


@dataclass(frozen=True)
class _Bounds:
    """Where each sequence lies among the packed tokens, as [batch, 1] each."""

    batch: ir.Value  # a scalar
    starts: ir.Value
    key_starts: ir.Value
    stops: ir.Value


class LoopedAttention:
    """What depends only on the packing is built once, and shared by all layers."""

    def __init__(self, build: Builder, shapes: Shapes) -> None:
        self._build, self._shapes = build, shapes
        self._bounds = functools.cache(self._find_bounds)
        self._corners = functools.cache(self._with_column)
        self._biases = functools.cache(self._biases_by_sequence)

    def lower(self, attention: Attention) -> ir.Value:
        assert attention.packing is not None and attention.real is not None
        bounds = self._bounds(attention.packing, attention.real)
        if attention.causal and attention.size == attention.value_size and attention.size % _GROUPED_MULTIPLE == 0:
            return self._lower_causal(attention, bounds)
        attention = ungrouped(self._build, attention)
        (query, key, value), projection_bias = projections(self._build, attention)
        biases = attention.bias and self._biases(attention.bias, attention.packing, bounds, attention.packed_queries)

        def attend(body: Builder, row: ir.Value) -> ir.Value:
            def tokens(part: Columns, starts: ir.Value) -> ir.Value:
                first = body.op("Gather", self._corners(starts, part.start), row)
                last = body.op("Gather", self._corners(bounds.stops, part.stop), row)
                return body.op("Slice", part.source, first, last, [1, 2])

            if attention.packed_queries and bounds.starts is bounds.key_starts and fill_one_source(query, key, value):
                # For one short text each node costs as much as its work, so take the way with the fewest.
                first, last = body.op("Gather", bounds.starts, row), body.op("Gather", bounds.stops, row)
                widths = [part.stop - part.start for part in (query, key, value)]
                own = body.op("Slice", query.source, first, last, [1])
                return mix(body, row, *body.node("Split", own, widths, outputs=3, axis=2))
            if attention.packed_queries:
                queries = tokens(query, bounds.starts)
            else:
                queries = body.op("Gather", self._build.op("Unsqueeze", query.cut(self._build), [1]), row)
            return mix(body, row, queries, tokens(key, bounds.key_starts), tokens(value, bounds.key_starts))

        def mix(body: Builder, row: ir.Value, queries: ir.Value, keys: ir.Value, values: ir.Value) -> ir.Value:
            bias = body.op("SequenceAt", biases, row) if biases else None
            if bias and not attention.packed_queries:
                bias = _for_every_query(body, bias, body.op("Gather", body.op("Shape", queries), [1]))
            return body.op(
                f"{MICROSOFT}.MultiHeadAttention",
                *(queries, keys, values, projection_bias, None, bias),
                num_heads=attention.heads,
                scale=attention.scale,
            )

        results = self._for_each_row(bounds.batch, attend)
        return self._build.op("ConcatFromSequence", results, axis=int(attention.packed_queries))

    def _lower_causal(self, attention: Attention, bounds: _Bounds) -> ir.Value:
        """GroupQueryAttention needs no bias, skips the hidden half of the softmax, and shares keys without copies."""
        build = self._build
        lengths = build.cast(build.op("Sub", bounds.stops, bounds.starts), ir.DataType.INT32)
        totals, lasts = build.op("Reshape", lengths, [-1]), build.op("Sub", lengths, np.int32(1))

        def attend(body: Builder, row: ir.Value) -> ir.Value:
            start, stop, last, total = (body.op("Gather", x, row) for x in (bounds.starts, bounds.stops, lasts, totals))
            own = [body.op("Slice", x, start, stop, [1]) for x in (attention.query, attention.key, attention.value)]
            return body.node(
                f"{MICROSOFT}.GroupQueryAttention",
                *(*own, None, None, last, total),
                outputs=3,
                num_heads=attention.heads,
                kv_num_heads=attention.key_heads,
                scale=attention.scale,
            )[0]

        return build.op("ConcatFromSequence", self._for_each_row(bounds.batch, attend), axis=1)

    def _find_bounds(self, packing: Packing, keys: ir.Value) -> _Bounds:
        build = self._build
        lengths = build.reduce("ReduceSum", build.cast(packing.kept, INT64), 1)
        stops = build.op("CumSum", lengths, 0)
        starts = key_starts = build.op("Sub", stops, lengths)
        if keys is not packing.kept:
            key_starts = build.op("Sub", stops, build.reduce("ReduceSum", build.cast(keys, INT64), 1))
        return _Bounds(build.size(keys, 0), starts, key_starts, stops)

    def _with_column(self, tokens: ir.Value, column: int) -> ir.Value:
        return self._build.op("Pad", tokens, [0, 0, 0, 1], column)

    def _biases_by_sequence(self, bias: ir.Value, packing: Packing, bounds: _Bounds, packed_queries: bool) -> ir.Value:
        shape = self._shapes.of(bias) or (0,) * 4
        positions = self._build.op("Reshape", self._build.op("Gather", packing.places, 1, axis=2), [-1])

        def cut(body: Builder, row: ir.Value) -> ir.Value:
            result = bias if shape[0] == 1 else body.op("Gather", bias, body.op("Unsqueeze", row, [0]))
            stop = body.op("Gather", bounds.stops, row)
            for axis, starts in [(2, bounds.starts), (3, bounds.key_starts)][not packed_queries :]:
                own = body.op("Slice", positions, body.op("Gather", starts, row), stop)
                # MultiHeadAttention does not broadcast over these axes, so one of length 1 is repeated.
                result = body.op("Gather", result, body.op("Mul", own, 0) if shape[axis] == 1 else own, axis=axis)
            return result

        return self._for_each_row(bounds.batch, cut)

    def _for_each_row(self, batch: ir.Value, compute: Callable[[Builder, ir.Value], ir.Value]) -> ir.Value:
        """The sequence of what `compute` gives for each row's number."""
        build, tensors = self._build, ir.SequenceType(ir.TensorType(ir.DataType.FLOAT))
        row = ir.Value(name=build.name("row"), type=ir.TensorType(INT64), shape=ir.Shape([]))
        going = ir.Value(name=build.name("going"), type=ir.TensorType(ir.DataType.BOOL), shape=ir.Shape([]))
        before = ir.Value(name=build.name("before"), type=tensors)
        graph = ir.Graph([row, going, before], [], nodes=[], name=build.name("each_row"))
        body = build.within(graph)
        after = body.op("SequenceInsert", before, compute(body, row))
        after.type = tensors
        graph.outputs.extend([going, after])
        return build.op("Loop", batch, None, build.op("SequenceEmpty"), body=graph)


def _for_every_query(build: Builder, bias: ir.Value, count: ir.Value) -> ir.Value:
    return build.op("Expand", bias, build.op("Concat", count, [1], axis=0))
