"""Attention as one operator that says what is meant. Lowering picks the form that each target runs fastest."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from onnxpress.graph.edit import Builder, attribute, operand, optional
from onnxpress.graph.operators import ATTENTION

QUERY, KEY, VALUE, BIAS, REAL = range(5)


@dataclass(frozen=True)
class Packing:
    """Where a batch's tokens lie once they stand in one row of T.

    Sequences follow each other. Within one, tokens that are kept only because something reads them come first.
    """

    kept: ir.Value  # bool [batch, length]
    places: ir.Value  # int64 [1, T, 2]: each token's row and position in the batch
    slots: ir.Value  # int64 [batch, length]: each kept token's index in T, and 0 elsewhere


@dataclass(frozen=True)
class Attention:
    """`softmax(scale * query @ key + bias) @ value` for each head, over the keys that are `real`."""

    query: ir.Value  # [batch, queries, heads * size], or packed
    key: ir.Value  # [batch, length, heads * size], or packed
    value: ir.Value  # [batch, length, heads * value_size], or packed
    bias: ir.Value | None  # four axes that broadcast to [batch, heads, queries, length]
    real: ir.Value | None  # bool [batch, length]
    heads: int
    size: int
    value_size: int
    scale: float
    packing: Packing | None = None  # keys and values are packed, as [1, T, width]
    packed_queries: bool = False  # so are the queries and the result

    def add_to(self, build: Builder) -> ir.Value:
        packing = (self.packing.kept, self.packing.places, self.packing.slots) if self.packing else ()
        return build.op(
            ATTENTION,
            *(self.query, self.key, self.value, self.bias, self.real, *packing),
            heads=self.heads,
            size=self.size,
            value_size=self.value_size,
            scale=self.scale,
            packed_queries=int(self.packed_queries),
        )


def attention_at(node: ir.Node) -> Attention:
    packed = len(node.inputs) > REAL + 1
    return Attention(
        operand(node, QUERY),
        operand(node, KEY),
        operand(node, VALUE),
        optional(node, BIAS),
        optional(node, REAL),
        heads=attribute(node, "heads"),
        size=attribute(node, "size"),
        value_size=attribute(node, "value_size"),
        scale=attribute(node, "scale"),
        packing=Packing(*(operand(node, REAL + offset) for offset in (1, 2, 3))) if packed else None,
        packed_queries=bool(attribute(node, "packed_queries")),
    )
