"""Lowering, the last step before writing: replace onnxpress's internal operators with the target's fastest ones."""

from __future__ import annotations

import dataclasses
import functools
import math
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
from onnxpress.rewrites.lowering.blocked_attention import LONGEST_UNBLOCKED, LongInputs
from onnxpress.rewrites.lowering.cached_attention import cached_attention
from onnxpress.rewrites.lowering.dense_attention import dense_attention, projections
from onnxpress.rewrites.lowering.integer_attention import integer_attention
from onnxpress.rewrites.lowering.looped_attention import LoopedAttention
from onnxpress.rewrites.lowering.operators import fuse_skips, keep_skips_apart, lower_gelu, lower_rms_norm, lower_rotary
from onnxpress.rewrites.lowering.sequences import Sequences
from onnxpress.rewrites.lowering.spread_attention import spread_attention
from onnxpress.targets import Target


def lower(model: ir.Model, target: Target, exact: bool = True, longest: float = math.inf) -> None:
    """Lower `model` in place, for inputs of up to `longest` tokens. Unless `exact`, GELU may use its tanh form."""
    if target.on_gpu:
        fuse_skips(model)
    shapes, build = Shapes(model), Builder(model)
    looped, sequences = LoopedAttention(build, shapes), functools.cache(functools.partial(Sequences, build))
    long_inputs = LongInputs(build, shapes, target)

    def attend(attention: Attention) -> ir.Value:
        if longest > LONGEST_UNBLOCKED and long_inputs.applies(attention):
            is_short = long_inputs.is_short(attention)
            return long_inputs.lower(attention, lambda branch: attend_at_once(branch, attention, is_short))
        return attend_at_once(build, attention, None)

    def attend_at_once(build: Builder, attention: Attention, is_needed: ir.Value | None) -> ir.Value:
        rows = None if attention.packing is None else functools.partial(sequences, attention.packing, attention.real)
        if attention.scales is not None:
            return integer_attention(build, attention, rows() if rows else None)
        if rows is None:
            return dense_attention(build, attention, target, shapes)
        if not target.cheap_loops:
            return spread_attention(build, attention, shapes)
        # In wasm a loop's nodes cost so much that looping pays only for causal attention, which skips half the scores.
        if target.on_wasm and not attention.causal:
            fused = projections(build, attention)
            return rows().unless_alone(build, fused, lambda branch: spread_attention(branch, attention, shapes, fused))
        return looped.lower(build, attention, rows(), is_needed)

    # Go in reverse, so that each node still has the inputs that `shapes` knows.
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
        else:
            results = [_with_repeats(build, attention_at(node), attend)]
        for old, new in zip(node.outputs, results, strict=True):
            new.dtype = old.dtype or ir.DataType.FLOAT
            replace(old, new)
    long_inputs.finish()
    sort_and_prune(model)
    if target.runtime_operators and not target.on_gpu:
        keep_skips_apart(model)
    eliminate_common_subexpressions(model)


def _with_repeats(build: Builder, attention: Attention, attend: Callable[[Attention], ir.Value]) -> ir.Value:
    """Restore shared-prefix tokens before `attend` and drop them after, since attention needs a row's every token."""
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
