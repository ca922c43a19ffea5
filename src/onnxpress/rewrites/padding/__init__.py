"""Padding removal: run per-token operators on the real (non-padding) tokens only."""

from __future__ import annotations

import dataclasses

import onnx_ir as ir

from onnxpress.graph.edit import ATTENTION, kind, optional
from onnxpress.graph.layers import linear_at
from onnxpress.graph.ports import has_cache
from onnxpress.graph.shapes import Shapes
from onnxpress.rewrites.attention_node import REAL
from onnxpress.rewrites.padding.region import Region, find_region
from onnxpress.rewrites.padding.repack import repack
from onnxpress.rewrites.rewrite import Context, Outcome, Rewrite
from onnxpress.runtime.padding import is_mask


def remove_padding(model: ir.Model, context: Context) -> Outcome:
    attentions = [node for node in model.graph if kind(node) == ATTENTION]
    masks = list(dict.fromkeys(real for node in attentions if (real := optional(node, REAL)) is not None))
    has_mask = any(is_mask(value.name or "") for value in model.graph.inputs) and not has_cache(model)
    if not masks and not has_mask:
        return Outcome(0)
    if context.why_keep_padding or not masks:
        return Outcome(0, reason=context.why_keep_padding or "no mask could be shown to hide only unused keys")
    count = left = if_dropped = 0
    for real in masks:
        shapes = Shapes(model)
        length = (shapes.of(real) or (1, 1))[1]
        if length == 1:  # nothing to remove
            continue
        per_token = {
            node for node in model.graph if linear_at(node) and length in (shapes.of(node.inputs[0]) or ())[:-1]
        }
        region = find_region(model, shapes, real, context)
        packed = _packed(region, per_token)
        dropping = dataclasses.replace(context, exact_at_padding=False)
        if_dropped += packed if context == dropping else _packed(find_region(model, shapes, real, dropping), per_token)
        if packed:
            repack(model, shapes, region)
        count, left = count + packed, left + len(per_token) - packed
    reason = "the outputs keep their values at padded positions" if if_dropped > count else ""
    reason = reason or "padded positions reach the answer through the others" * bool(left)
    return Outcome(count, count + left, reason, keeps_padding=if_dropped > count)


def _packed(region: Region, linears: set[ir.Node]) -> int:
    return len(linears & region.nodes.keys()) if region.pays else 0


REWRITE = Rewrite("padding", "matmuls run without padding", remove_padding)
