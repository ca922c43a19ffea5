"""Lowering, the last step before writing: replace our own operators with the fastest that the target has."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

import onnx_ir as ir

from onnxpress.graph.edit import (
    ATTENTION,
    CACHED_ATTENTION,
    GELU,
    RMS_NORM,
    ROTARY,
    Builder,
    kind,
    replace,
    sort_and_prune,
)
from onnxpress.graph.shapes import Shapes
from onnxpress.rewrites.attention_node import Attention, attention_at, cache_at
from onnxpress.rewrites.cleanup.no_ops import eliminate_common_subexpressions
from onnxpress.rewrites.lowering.cached_attention import cached_attention
from onnxpress.rewrites.lowering.dense_attention import dense_attention, projections
from onnxpress.rewrites.lowering.integer_attention import integer_attention
from onnxpress.rewrites.lowering.looped_attention import LoopedAttention
from onnxpress.rewrites.lowering.operators import fuse_skips, keep_skips_apart, lower_gelu, lower_rms_norm, lower_rotary
from onnxpress.rewrites.lowering.sequences import Sequences
from onnxpress.rewrites.lowering.spread_attention import spread_attention
from onnxpress.targets import Target


def lower(model: ir.Model, target: Target, exact: bool = True) -> None:
    """Unless `exact`, GELU may take its faster tanh form, whose error is far below that of eight bits."""
    if target.on_gpu:
        fuse_skips(model)
    shapes, build = Shapes(model), Builder(model)
    looped, sequences = LoopedAttention(build, shapes), functools.cache(functools.partial(Sequences, build))

    def attend_packed(attention: Attention) -> ir.Value:
        if attention.scales is not None:
            return integer_attention(build, attention, sequences(attention.packing, attention.real))
        if not target.cheap_loops:
            return spread_attention(build, attention, shapes)
        rows = sequences(attention.packing, attention.real)
        # In wasm each node of a loop costs so much that it pays only by skipping a causal half.
        if target.on_wasm and not attention.causal:
            projected = projections(build, attention)
            return rows.unless_alone(projected, lambda branch: spread_attention(branch, attention, shapes, projected))
        return looped.lower(attention, rows)

    # From the end, so that each node still sees the inputs that `shapes` knows.
    for node in reversed(list(model.graph)):
        if kind(node) == GELU:
            results = [lower_gelu(build, node, target, exact)]
        elif kind(node) == RMS_NORM:
            results = [lower_rms_norm(build, node, target)]
        elif kind(node) == ROTARY:
            results = [lower_rotary(build, node, target, shapes)]
        elif kind(node) == CACHED_ATTENTION:
            results = cached_attention(build, attention_at(node), cache_at(node), target, shapes)
        elif kind(node) != ATTENTION:
            continue
        elif (attention := attention_at(node)).packing is not None:
            results = [_with_repeats(build, attention, attend_packed)]
        elif attention.scales is not None:
            results = [integer_attention(build, attention, None)]
        else:
            results = [dense_attention(build, attention, target, shapes)]
        for old, new in zip(node.outputs, results, strict=True):
            new.dtype = old.dtype or ir.DataType.FLOAT
            replace(old, new)
    sort_and_prune(model)
    if target.runtime_operators and not target.on_gpu:
        keep_skips_apart(model)
    eliminate_common_subexpressions(model)


def _with_repeats(build: Builder, attention: Attention, attend: Callable[[Attention], ir.Value]) -> ir.Value:
    """Attention needs every token of a row, so those that were left out as repeats are put back around it."""
    if (sharing := attention.sharing) is None:
        return attend(attention)
    query, key, value = (
        build.op("Gather", item, sharing.stand_ins, axis=1)
        for item in (attention.query, attention.key, attention.value)
    )
    if not attention.packed_queries:
        return attend(dataclasses.replace(attention, key=key, value=value))
    result = attend(dataclasses.replace(attention, query=query, key=key, value=value))
    return build.op("Gather", result, sharing.distinct, axis=1)
