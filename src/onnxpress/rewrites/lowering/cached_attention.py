"""Lower attention over new tokens and a key/value cache.

Query heads that share keys are folded into one head, as extra queries. Each key is then read once, which at
long contexts is faster than GroupQueryAttention, and works with any padding on every provider.

The gpu target uses plain matmuls. CUDA's MultiHeadAttention fails on a bias for some numbers of queries unless
there are as many keys, and both folding and a cache make the two differ. For one new token with a bias, CUDA would
run the same matmuls anyway.
"""

from __future__ import annotations

import dataclasses

import onnx_ir as ir

from onnxpress.graph.control_flow import either
from onnxpress.graph.edit import MICROSOFT, Builder
from onnxpress.graph.shapes import Shapes
from onnxpress.rewrites.attention_node import Attention, Cache
from onnxpress.rewrites.lowering.dense_attention import by_head, masking_bias, mixed
from onnxpress.targets import GPU, Target


def cached_attention(
    build: Builder, attention: Attention, cache: Cache, target: Target, shapes: Shapes
) -> list[ir.Value]:
    """Return the attention's result, and the keys and values to cache for the next call."""
    heads, bias = attention.key_heads, masking_bias(build, attention)
    query = _fold_queries(build, attention)
    if bias is not None and attention.group > 1:
        bias = _fold_bias(build, attention, bias, shapes.of(attention.bias) or (1, 1, 1, 1))
    if target.runtime_operators and target != GPU and cache.is_filled is None:
        result, *presents = build.node(
            f"{MICROSOFT}.MultiHeadAttention",
            *(query, attention.key, attention.value, None, None, bias, cache.key, cache.value),
            outputs=3,
            num_heads=heads,
            scale=attention.scale,
        )
        return [_unfold_result(build, attention, result), *presents]

    query, *presents = by_head(build, dataclasses.replace(attention, query=query))
    if cache.is_filled is None:
        keys = build.op("Concat", cache.key, presents[0], axis=2)
        values = build.op("Concat", cache.value, presents[1], axis=2)
        return [_unfold_result(build, attention, mixed(build, attention, query, keys, values, bias)), keys, values]

    # With the matmuls inside, neither branch has to copy the encoder's keys out.
    result = either(
        build,
        cache.is_filled,
        lambda inner: mixed(inner, attention, query, cache.key, cache.value, bias),
        lambda inner: mixed(inner, attention, query, presents[0], presents[1], bias),
    )
    return [_unfold_result(build, attention, result), *presents]


def _fold_queries(build: Builder, attention: Attention) -> ir.Value:
    """Reshape the queries to [batch, group * queries, key heads * size], so that each group acts as one head."""
    if attention.group == 1:
        return attention.query
    split = build.op("Reshape", attention.query, [0, 0, attention.key_heads, attention.group, attention.size])
    folded = build.op("Transpose", split, perm=[0, 3, 1, 2, 4])
    return build.op("Reshape", folded, [0, -1, attention.key_heads * attention.size])


def _unfold_result(build: Builder, attention: Attention, result: ir.Value) -> ir.Value:
    if attention.group == 1:
        return result
    split = build.op("Reshape", result, [0, attention.group, -1, attention.key_heads, attention.value_size])
    unfolded = build.op("Transpose", split, perm=[0, 2, 3, 1, 4])
    return build.op("Reshape", unfolded, [0, 0, attention.heads * attention.value_size])


def _fold_bias(build: Builder, attention: Attention, bias: ir.Value, shape: tuple[object, ...]) -> ir.Value:
    if shape[1] != 1:
        return build.op("Reshape", bias, [0, attention.key_heads, -1, 0])
    return bias if shape[2] == 1 else build.op("Concat", *[bias] * attention.group, axis=2)
