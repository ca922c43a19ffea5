"""Attention over a whole batch at once."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxpress.graph.edit import MICROSOFT, Builder
from onnxpress.rewrites.attention_node import Attention
from onnxpress.rewrites.lowering.projections import projections
from onnxpress.targets import Target

# Low enough to hide a key, and high enough that adding another mask to it stays finite.
_HIDDEN_KEY = float(np.finfo(np.float32).min) / 4


def dense_attention(build: Builder, attention: Attention, target: Target) -> ir.Value:
    # Without a mask MultiHeadAttention takes its flash path. With one it is slower than the plain operators.
    if not target.runtime_operators or attention.bias is not None or attention.real is not None:
        return plain_attention(build, attention)
    parts, bias = projections(build, attention)
    inputs = [build.op("Slice", part.source, [part.start], [part.stop], [2]) for part in parts]
    return build.op(f"{MICROSOFT}.MultiHeadAttention", *inputs, bias, num_heads=attention.heads, scale=attention.scale)


def plain_attention(build: Builder, attention: Attention) -> ir.Value:
    def by_head(value: ir.Value, size: int, perm: list[int]) -> ir.Value:
        return build.op("Transpose", build.op("Reshape", value, [0, 0, attention.heads, size]), perm=perm)

    query, key = (
        by_head(attention.query, attention.size, [0, 2, 1, 3]),
        by_head(attention.key, attention.size, [0, 2, 3, 1]),
    )
    scores = build.op("Mul", build.op("MatMul", query, key), attention.scale)
    bias = attention.bias
    if attention.real is not None:
        keys = build.op("Unsqueeze", attention.real, [1, 2])
        bias = build.op("Where", keys, 0.0 if bias is None else bias, _HIDDEN_KEY)
    weights = build.op("Softmax", scores if bias is None else build.op("Add", scores, bias), axis=-1)
    mixed = build.op("MatMul", weights, by_head(attention.value, attention.value_size, [0, 2, 1, 3]))
    joined = build.op("Transpose", mixed, perm=[0, 2, 1, 3])
    return build.op("Reshape", joined, [0, 0, attention.heads * attention.value_size])
