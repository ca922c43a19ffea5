"""The last step before writing: put real operators, the fastest that the target has, in place of our own."""

from __future__ import annotations

import onnx_ir as ir

from onnxpress.graph.edit import Builder, kind, replace, tidy
from onnxpress.graph.operators import ATTENTION, CACHED_ATTENTION, GELU, RMS_NORM, ROTARY
from onnxpress.graph.shapes import Shapes
from onnxpress.rewrites.attention_node import attention_at, cache_at
from onnxpress.rewrites.cleanup.no_ops import merge_twins
from onnxpress.rewrites.lowering.activations import lower_gelu
from onnxpress.rewrites.lowering.cached_attention import cached_attention
from onnxpress.rewrites.lowering.dense_attention import dense_attention
from onnxpress.rewrites.lowering.looped_attention import LoopedAttention
from onnxpress.rewrites.lowering.norms import fuse_skips, keep_skips_apart, lower_rms_norm
from onnxpress.rewrites.lowering.rotary import lower_rotary
from onnxpress.rewrites.lowering.spread_attention import spread_attention
from onnxpress.targets import Target


def lower(model: ir.Model, target: Target, exact: bool = True) -> None:
    """Unless `exact`, GELU may take its faster tanh form, whose error is far below that of eight bits."""
    if target.on_gpu:
        fuse_skips(model)
    shapes, build = Shapes(model), Builder(model)
    looped = LoopedAttention(build, shapes)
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
        elif (attention := attention_at(node)).packing is None:
            results = [dense_attention(build, attention, target)]
        elif target.cheap_loops:
            results = [looped.lower(attention)]
        else:
            results = [spread_attention(build, attention, shapes)]
        for old, new in zip(node.outputs, results, strict=True):
            new.dtype = old.dtype or ir.DataType.FLOAT
            replace(old, new)
    tidy(model)
    if target.runtime_operators and not target.on_gpu:
        keep_skips_apart(model)
    merge_twins(model)
