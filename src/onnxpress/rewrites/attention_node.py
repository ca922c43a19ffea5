"""onnxpress's internal Attention operator. Lowering replaces it with the form that each target runs fastest."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxpress.graph.edit import ATTENTION, CACHED_ATTENTION, Builder, attribute, kind, operand, optional
from onnxpress.runtime.tensors import Array

QUERY, KEY, VALUE, BIAS, REAL = range(5)
# In int8, queries run from 0 to 127 about this zero point, keys to ±127 and values to ±64. One side of each matmul thus
# has seven bits, so that AVX2, which adds two neighbouring products in 16 bits, cannot saturate.
QUERY_ZERO, KEY_STEPS, VALUE_STEPS = 64, 127, 64


@dataclass(frozen=True)
class IntegerScales:
    """Scales for int8 attention, which quantizes `(x - centre) / step`. They are static, so rows stay independent."""

    steps: tuple[Array, ...]  # per-channel scales of the query, the key and the value
    centres: tuple[Array, ...]
    length: int  # the number of queries, or 0 if it is not fixed


@dataclass(frozen=True)
class Packing:
    """Where a batch's tokens lie after padding is removed and they are packed into one row of T tokens.

    Sequences follow each other. Within a sequence, any padded tokens that a later node reads come first.
    """

    kept: ir.Value  # bool [batch, length]
    places: ir.Value  # int64 [1, T, 2]: each token's row and position in the batch
    slots: ir.Value  # int64 [batch, length]: each kept token's index in T, and 0 elsewhere


@dataclass(frozen=True)
class Sharing:
    """Maps between all T packed tokens and the D distinct ones. Only attention sees the repeats of a shared prefix."""

    distinct: ir.Value  # int64 [D]: the index in T of each token that is kept, in order
    stand_ins: ir.Value  # int64 [T]: the index in D of each token, or of the token that it repeats


@dataclass(frozen=True)
class Cache:
    """Keys and values of earlier calls, as [batch, key heads, length, size]. The bias and mask include them."""

    key: ir.Value
    value: ir.Value
    # Set only for cross-attention, whose keys do not grow: bool [1], whether to use the cache and not the new keys.
    is_filled: ir.Value | None


@dataclass(frozen=True)
class Attention:
    """Multi-head attention, `softmax(scale * query @ key + bias) @ value`, over the keys that are not padding."""

    query: ir.Value  # [batch, queries, heads * size], or packed
    key: ir.Value  # [batch, length, key heads * size], or packed
    value: ir.Value  # [batch, length, key heads * value_size], or packed
    bias: ir.Value | None  # four axes that broadcast to [batch, heads, queries, length]
    real: ir.Value | None  # bool [batch, length], false at padding
    heads: int
    size: int
    value_size: int
    scale: float
    packing: Packing | None = None  # if set, keys and values are packed, as [1, T, width]
    packed_queries: bool = False  # the queries and the result are packed too
    group: int = 1  # the number of consecutive query heads that share one key/value head
    causal_bias: bool = False  # among non-padding tokens, the bias is only a causal mask
    causal: bool = False  # `causal_bias` holds and no padding is packed, so a kernel needs no bias
    sharing: Sharing | None = None  # if set, packed tensors hold only the distinct tokens, as [1, D, width]
    # If the bias is only a sliding window among non-padding tokens: the positions visible before and after a query.
    reach: tuple[int, int] | None = None
    scales: IntegerScales | None = None  # if set, both matmuls run in int8

    @property
    def key_heads(self) -> int:
        return self.heads // self.group

    def add_to(self, build: Builder) -> ir.Value:
        packing = (self.packing.kept, self.packing.places, self.packing.slots) if self.packing else ()
        sharing = (self.sharing.distinct, self.sharing.stand_ins) if self.sharing else ()
        return self._node(build, ATTENTION, (*packing, *sharing), outputs=1)[0]

    def add_cached_to(self, build: Builder, cache: Cache) -> Sequence[ir.Value]:
        """Add a CachedAttention node. Return its result, and the keys and values to cache for the next call."""
        return self._node(build, CACHED_ATTENTION, (cache.key, cache.value, cache.is_filled), outputs=3)

    def _node(self, build: Builder, operator: str, more: Sequence[ir.Value | None], outputs: int) -> Sequence[ir.Value]:
        results = build.node(
            operator,
            *(self.query, self.key, self.value, self.bias, self.real, *more),
            outputs=outputs,
            heads=self.heads,
            size=self.size,
            value_size=self.value_size,
            scale=self.scale,
            packed_queries=int(self.packed_queries),
            group=self.group,
            causal_bias=int(self.causal_bias),
            causal=int(self.causal),
            reach=list(self.reach or (-1, -1)),
        )
        node = results[0].producer()
        assert node is not None
        node.meta["scales"] = self.scales
        return results


def cache_at(node: ir.Node) -> Cache:
    return Cache(operand(node, REAL + 1), operand(node, REAL + 2), optional(node, REAL + 3))


def attention_at(node: ir.Node) -> Attention:
    packed = kind(node) == ATTENTION and len(node.inputs) > REAL + 1
    before, after = attribute(node, "reach")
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
        group=attribute(node, "group"),
        causal_bias=bool(attribute(node, "causal_bias")),
        causal=bool(attribute(node, "causal")),
        sharing=Sharing(operand(node, REAL + 4), operand(node, REAL + 5)) if len(node.inputs) > REAL + 4 else None,
        reach=(before, after) if before >= 0 else None,
        scales=node.meta.get("scales"),
    )
