"""The last step before writing: put real operators, the fastest that the target has, in place of our own."""

from __future__ import annotations

import onnx_ir as ir

from onnxpress.graph.edit import Builder, kind, replace, tidy
from onnxpress.graph.operators import ATTENTION, GELU, RMS_NORM
from onnxpress.graph.shapes import Shapes
from onnxpress.rewrites.attention_node import attention_at
from onnxpress.rewrites.cleanup.no_ops import merge_twins
from onnxpress.rewrites.lowering.activations import lower_gelu
from onnxpress.rewrites.lowering.dense_attention import dense_attention
from onnxpress.rewrites.lowering.looped_attention import LoopedAttention
from onnxpress.rewrites.lowering.norms import keep_skips_apart, lower_rms_norm
from onnxpress.rewrites.lowering.spread_attention import spread_attention
from onnxpress.targets import Target


def lower(model: ir.Model, target: Target, exact: bool = True) -> None:
    """Unless `exact`, GELU may take its faster tanh form, whose error is far below that of eight bits."""
    shapes, build = Shapes(model), Builder(model)
    looped = LoopedAttention(build, shapes)
    # From the end, so that each node still sees the inputs that `shapes` knows.
    for node in reversed(list(model.graph)):
        if kind(node) == GELU:
            result = lower_gelu(build, node, target, exact)
        elif kind(node) == RMS_NORM:
            result = lower_rms_norm(build, node, target)
        elif kind(node) != ATTENTION:
            continue
        elif (attention := attention_at(node)).packing is None:
            result = dense_attention(build, attention, target)
        elif target.cheap_loops:
            result = looped.lower(attention)
        else:
            result = spread_attention(build, attention, shapes)
        result.dtype = node.outputs[0].dtype or ir.DataType.FLOAT
        replace(node.outputs[0], result)
    tidy(model)
    if target.runtime_operators:
        keep_skips_apart(model)
    merge_twins(model)
