"""Padding removal: run everything that treats each token alone on the real tokens only."""

from __future__ import annotations

import onnx_ir as ir

from onnxpress.graph.decoder_ports import has_cache
from onnxpress.graph.edit import kind, optional
from onnxpress.graph.operators import ATTENTION
from onnxpress.graph.products import product_at
from onnxpress.graph.shapes import Shapes
from onnxpress.rewrites.attention_node import REAL
from onnxpress.rewrites.padding.region import find_region
from onnxpress.rewrites.padding.repack import repack
from onnxpress.rewrites.rewrite import Context, Outcome, Rewrite


def remove_padding(model: ir.Model, context: Context) -> Outcome:
    attentions = [node for node in model.graph if kind(node) == ATTENTION]
    masks = list(dict.fromkeys(real for node in attentions if (real := optional(node, REAL)) is not None))
    if not masks:
        has_mask = any("mask" in (value.name or "") for value in model.graph.inputs) and not has_cache(model)
        return Outcome(0, reason="no attention was found that hides padded keys" if has_mask else "")
    if context.why_keep_padding:
        return Outcome(0, reason=context.why_keep_padding)
    count = left = 0
    for real in masks:
        shapes = Shapes(model)
        length = (shapes.of(real) or (1, 1))[1]
        if length == 1:  # nothing to remove
            continue
        region = find_region(model, shapes, real)
        per_token = [
            node for node in model.graph if product_at(node) and length in (shapes.of(node.inputs[0]) or ())[:-1]
        ]
        packed = [node for node in per_token if node in region.nodes] if region.pays else []
        if packed:
            repack(model, shapes, region)
        count, left = count + len(packed), left + len(per_token) - len(packed)
    return Outcome(count, count + left, "padded positions reach the answer through the others" if left else "")


REWRITE = Rewrite("products run without padding", remove_padding)
