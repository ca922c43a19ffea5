"""Locate each sequence among a batch's packed tokens."""

from __future__ import annotations

import functools
from collections.abc import Callable

import onnx_ir as ir

from onnxpress.graph.control_flow import Branch, either
from onnxpress.graph.edit import Builder
from onnxpress.rewrites.attention_node import Packing
from onnxpress.rewrites.lowering.dense_attention import Columns, Projections

INT64 = ir.DataType.INT64


class Sequences:
    """Each sequence's bounds among the packed tokens, built once for all layers. Each bound is [batch, 1]."""

    def __init__(self, build: Builder, packing: Packing, keys: ir.Value) -> None:
        self._build, self._keys, self.packing = build, keys, packing
        lengths = build.reduce("ReduceSum", build.cast(packing.kept, INT64), 1)
        self.count = build.size(keys, 0)
        self.stops = build.op("CumSum", lengths, 0)
        self.starts = self.key_starts = build.op("Sub", self.stops, lengths)
        if keys is not packing.kept:
            self.key_starts = build.op("Sub", self.stops, build.reduce("ReduceSum", build.cast(keys, INT64), 1))
        self._is_alone = functools.cache(self._find_alone)

    def unless_alone(self, build: Builder, projected: Projections, attend: Branch) -> ir.Value:
        """Build an If that bypasses `attend` for a single sequence, since slices and masks slow a short text by 5%."""
        is_alone = self._is_alone(projected.attention.bias is not None)
        return either(build, is_alone, projected.attend_to_all, attend)

    def slicer(self, build: Builder, part: Columns, are_keys: bool) -> Callable[[Builder, ir.Value], ir.Value]:
        """Return a function that slices one row's tokens from `part` in one copy, for a loop in `build`'s graph."""
        firsts = build.op("Pad", self.key_starts if are_keys else self.starts, [0, 0, 0, 1], part.start)
        lasts = build.op("Pad", self.stops, [0, 0, 0, 1], part.stop)
        return lambda body, row: body.op(
            "Slice", part.source, body.op("Gather", firsts, row), body.op("Gather", lasts, row), [1, 2]
        )

    def _find_alone(self, unpadded: bool) -> ir.Value:
        """Build the condition that the packed tokens are one sequence's keys, with no padding at all if `unpadded`."""
        build, others = self._build, self.count
        if unpadded:
            hidden = build.op("ReduceSum", build.cast(build.op("Not", self._keys), INT64), keepdims=0)
            others = build.op("Add", others, hidden)
        elif self.key_starts is not self.starts:
            others = build.op("Add", others, build.op("ReduceSum", self.key_starts, keepdims=0))
        return build.op("Equal", others, 1)
