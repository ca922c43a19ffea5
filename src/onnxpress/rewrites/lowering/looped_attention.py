"""Lower attention over packed tokens to a loop over sequences, which computes no padding and needs no padding mask."""

from __future__ import annotations

import functools

import numpy as np
import onnx_ir as ir

from onnxpress.graph.control_flow import collect, joined
from onnxpress.graph.edit import MICROSOFT, Builder
from onnxpress.graph.shapes import Shapes
from onnxpress.rewrites.attention_node import Attention
from onnxpress.rewrites.lowering.dense_attention import for_every_pair, projections
from onnxpress.rewrites.lowering.sequences import Sequences

_GROUPED_MULTIPLE = 8  # GroupQueryAttention's head size must be a multiple of this


class LoopedAttention:
    def __init__(self, build: Builder, shapes: Shapes) -> None:
        self._build, self._shapes = build, shapes
        self._biases = functools.cache(self._biases_by_sequence)

    def lower(self, build: Builder, attention: Attention, sequences: Sequences, is_needed: ir.Value | None) -> ir.Value:
        """Lower `attention`. In an If branch, `is_needed` is its condition, which gates the biases built outside."""
        if attention.causal and attention.size == attention.value_size and attention.size % _GROUPED_MULTIPLE == 0:
            return self._lower_causal(build, attention, sequences)
        projected = projections(build, attention)
        biases = attention.bias and self._biases(attention.bias, sequences, attention.packed_queries, is_needed)

        def looped(branch: Builder) -> ir.Value:
            query, *others = projected.parts
            queries_of = sequences.slicer(branch, query, are_keys=False) if attention.packed_queries else query.row
            slicers = [queries_of, *(sequences.slicer(branch, part, are_keys=True) for part in others)]

            def one_row(body: Builder, row: ir.Value) -> ir.Value:
                inputs = [slicer(body, row) for slicer in slicers]
                bias = body.op("SequenceAt", biases, row) if biases else None
                if bias and not attention.packed_queries:
                    bias = for_every_pair(body, bias, *inputs[:2])
                return projected.attend(body, inputs, bias)

            return joined(branch, sequences.count, one_row, axis=int(attention.packed_queries))

        return sequences.unless_alone(build, projected, looped)

    def _lower_causal(self, build: Builder, attention: Attention, sequences: Sequences) -> ir.Value:
        """Use GroupQueryAttention, which needs no bias, skips the masked half of the scores and copies no keys."""
        lengths = build.cast(build.op("Sub", sequences.stops, sequences.starts), ir.DataType.INT32)
        bounds = (
            sequences.starts,
            sequences.stops,
            build.op("Sub", lengths, np.int32(1)),
            build.op("Reshape", lengths, [-1]),
        )

        def attend(body: Builder, row: ir.Value) -> ir.Value:
            start, stop, last, total = (body.op("Gather", x, row) for x in bounds)
            own = [body.op("Slice", x, start, stop, [1]) for x in (attention.query, attention.key, attention.value)]
            return body.node(
                f"{MICROSOFT}.GroupQueryAttention",
                *(*own, None, None, last, total),
                outputs=3,
                num_heads=attention.heads,
                kv_num_heads=attention.key_heads,
                scale=attention.scale,
            )[0]

        return joined(build, sequences.count, attend, axis=1)

    def _biases_by_sequence(
        self, bias: ir.Value, sequences: Sequences, packed_queries: bool, is_needed: ir.Value | None
    ) -> ir.Value:
        shape = self._shapes.of(bias) or (0,) * 4
        positions = self._build.op("Reshape", self._build.op("Gather", sequences.packing.places, 1, axis=2), [-1])

        def cut(body: Builder, row: ir.Value) -> list[ir.Value]:
            result = bias if shape[0] == 1 else body.op("Gather", bias, body.op("Unsqueeze", row, [0]))
            stop = body.op("Gather", sequences.stops, row)
            for axis, starts in [(2, sequences.starts), (3, sequences.key_starts)][not packed_queries :]:
                own = body.op("Slice", positions, body.op("Gather", starts, row), stop)
                # MultiHeadAttention does not broadcast over these axes, so one of length 1 is repeated.
                result = body.op("Gather", result, body.op("Mul", own, 0) if shape[axis] == 1 else own, axis=axis)
            return [result]

        count = sequences.count if is_needed is None else self._build.op("Where", is_needed, sequences.count, 0)
        return collect(self._build, count, cut)[0]
