"""Lower attention over a long input to a loop over blocks of queries, so that memory is linear in the length.

The bias has an entry for each query and key, so it is never computed whole either: each block computes its own rows.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from onnxpress.graph.control_flow import either, joined
from onnxpress.graph.edit import Builder, kind
from onnxpress.graph.shapes import Shapes
from onnxpress.rewrites.attention_node import Attention
from onnxpress.rewrites.axes import Sources, sources_of
from onnxpress.rewrites.lowering.dense_attention import masking_bias, plain_attention
from onnxpress.targets import CPU, Target

LONGEST_UNBLOCKED = 1024  # tokens; up to here the scores take a few MB for each head, and one kernel is faster
_BLOCK = 128
_NO_WEIGHT = 1000.0  # a key whose bias is this far below its row's largest gets a weight of exactly 0
_QUERY_AXIS = 2


class LongInputs:
    """Wraps attention in an If that runs it in blocks on long inputs. Call `finish` after lowering the last one."""

    def __init__(self, build: Builder, shapes: Shapes, target: Target) -> None:
        self._build, self._shapes, self._target = build, shapes, target
        self._whole_readers: dict[tuple[ir.Value, ir.Value], list[tuple[ir.Node, int]]] = {}  # by bias and condition
        self._conditions: dict[object, ir.Value] = {}

    def applies(self, attention: Attention) -> bool:
        """Whether the usual lowering would hold a full queries-by-keys score matrix of unbounded size."""
        target, is_packed = self._target, attention.packing is not None
        if target.on_gpu or attention.scales is not None or (is_packed and not attention.packed_queries):
            return False
        tokens = [attention.real] if is_packed else [attention.query, attention.key]
        if any(isinstance((self._shapes.of(value) or (0, 0))[1], int) for value in tokens):
            return False
        # With nothing to mask, MultiHeadAttention already works in blocks.
        is_unmasked = attention.bias is None and (target is CPU if is_packed else attention.real is None)
        return not (is_unmasked and target.runtime_operators)

    def is_short(self, attention: Attention) -> ir.Value:
        build, tokens = self._build, attention.real if attention.packing else attention.key
        assert tokens is not None
        length = (self._shapes.of(tokens) or (0, tokens))[1]
        if length not in self._conditions:
            # Use the first value that has this length, so that the condition is known before any bias is computed.
            graph = build.model.graph
            values = (*graph.inputs, *(value for node in graph for value in node.outputs))
            inputs = ((value, self._shapes.of(value) or ()) for value in values)
            source, axis = next(
                ((value, shape.index(length)) for value, shape in inputs if length in shape), (tokens, 1)
            )
            self._conditions[length] = build.op("LessOrEqual", build.size(source, axis), LONGEST_UNBLOCKED)
        return self._conditions[length]

    def lower(self, attention: Attention, usual: Callable[[Builder], ir.Value]) -> ir.Value:
        bias, is_short = attention.bias, self.is_short(attention)
        before = set(bias.uses()) if bias else set()
        result = either(self._build, is_short, usual, functools.partial(self._in_blocks, attention))
        if bias is not None and self._is_recomputed(bias, _QUERY_AXIS):
            self._whole_readers.setdefault((bias, is_short), []).extend(use for use in bias.uses() if use not in before)
        return result

    def finish(self) -> None:
        """Put each full bias behind an If, so that it is computed only for a short input."""
        for (bias, is_short), readers in self._whole_readers.items():
            whole = functools.partial(self._rows, value=bias, axis=_QUERY_AXIS, rows=None)
            guarded = either(self._build, is_short, whole, lambda branch: branch.op("ConstantOfShape", [1] * 4))
            for node, index in readers:
                node.replace_input_with(index, guarded)

    def _in_blocks(self, attention: Attention, build: Builder) -> ir.Value:
        packing = attention.packing
        query, key, value = (
            part if packing is None else build.op("Gather", build.op("Squeeze", part, [0]), packing.slots)
            for part in (attention.query, attention.key, attention.value)
        )
        length = build.size(query, 1)
        has_rows = attention.bias is not None and (self._shapes.of(attention.bias) or (0,) * 4)[_QUERY_AXIS] != 1

        def one_block(body: Builder, number: ir.Value) -> ir.Value:
            start = body.op("Mul", number, _BLOCK)
            rows = body.op("Range", start, body.op("Min", body.op("Add", start, _BLOCK), length), 1)
            own = self._rows(body, attention.bias, _QUERY_AXIS, rows) if attention.bias and has_rows else attention.bias
            block = dataclasses.replace(
                attention, query=body.op("Gather", query, rows, axis=1), key=key, value=value, bias=own
            )
            return plain_attention(body, _without_hidden_keys(body, block))

        result = joined(build, build.op("Div", build.op("Add", length, _BLOCK - 1), _BLOCK), one_block, axis=1)
        return result if packing is None else build.op("GatherND", result, packing.places)

    def _is_recomputed(self, value: ir.Value, axis: int) -> bool:
        """Whether `value` is quadratic in the length, and a subset of its rows along `axis` can be computed alone."""
        node, shape = value.producer(), self._shapes.of(value) or ()
        if node is None or len(node.outputs) > 1 or not shape or isinstance(shape[axis], int):
            return False
        if self._sources(node, axis) is None:
            return False
        others = [dim for place, dim in enumerate(shape) if place != axis and not isinstance(dim, int)]
        has_target = kind(node) not in ("Expand", "Reshape") or self._shapes.of(node.inputs[1]) == (len(shape),)
        return has_target and (shape[axis] in others or len(others) > 1)

    def _sources(self, node: ir.Node, axis: int) -> Sources | None:
        """Extend `sources_of` to an Expand that broadcasts along `axis`, which passes through with no source."""
        sources, given = sources_of(node, axis, self._shapes), self._shapes.of(node.inputs[0]) if node.inputs else None
        if sources is None and kind(node) == "Expand" and given is not None:
            place = axis - (self._shapes.rank(node.outputs[0]) or 0)
            return {} if -place > len(given) or given[place] == 1 else None
        return sources

    def _rows(self, build: Builder, value: ir.Value, axis: int, rows: ir.Value | None) -> ir.Value:
        """Compute only `rows` of `value` along `axis`, from copies of its producers. None computes all rows."""

        @functools.cache
        def selected(value: ir.Value, axis: int) -> ir.Value:
            node, shape = value.producer(), self._shapes.of(value) or ()
            if node is None or not self._is_recomputed(value, axis):
                return value if rows is None else build.op("Gather", value, rows, axis=axis)
            inputs, sources = list(node.inputs), self._sources(node, axis) or {}
            for index, source_axis in sources.items():
                source = inputs[index]
                assert source is not None
                inputs[index] = selected(source, source_axis)
            if rows is not None and kind(node) in ("Expand", "Reshape"):
                is_axis = np.arange(len(shape)) == axis
                inputs[1] = build.op("Where", is_axis, build.op("Shape", rows), inputs[1])
            copy = build.op(kind(node), *inputs, **node.attributes)
            copy.type = value.type
            return copy

        return selected(value, axis)


def _without_hidden_keys(build: Builder, attention: Attention) -> Attention:
    """Drop the keys that no query of the block sees. With a sliding window, the work is then linear in length."""
    if (bias := masking_bias(build, attention)) is None:
        return attention
    bias = build.op("Expand", bias, build.op("Unsqueeze", build.size(attention.key, 1), [0]))
    # Comparing with the row's maximum keeps every key of a fully masked query, so its weights do not change.
    is_hidden = build.op("Less", bias, build.op("Sub", build.reduce("ReduceMax", bias, -1), _NO_WEIGHT))
    by_key = build.op("Flatten", build.cast(build.op("Not", is_hidden), ir.DataType.FLOAT), axis=3)
    seen = build.op("Reshape", build.op("NonZero", build.reduce("ReduceMax", by_key, 0, keep=False)), [-1])
    key, value = (build.op("Gather", part, seen, axis=1) for part in (attention.key, attention.value))
    return dataclasses.replace(attention, key=key, value=value, bias=build.op("Gather", bias, seen, axis=3), real=None)
