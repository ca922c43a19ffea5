"""Mark packed attention whose bias is only a causal mask, so that a kernel can run without the bias."""

from __future__ import annotations

import dataclasses
import functools
import itertools

import numpy as np
import onnx_ir as ir

from onnxpress.errors import OnnxpressError
from onnxpress.graph.edit import ATTENTION, Builder, kind, replace
from onnxpress.graph.extract import extract, inputs_behind
from onnxpress.graph.shapes import Shapes
from onnxpress.rewrites.attention_node import attention_at
from onnxpress.rewrites.rewrite import Context, Evaluate, Outcome, Rewrite

_MASK_VALUES, _SHORT_LENGTH = (0, 1, 2), 6


def mark_causal(model: ir.Model, context: Context) -> Outcome:
    keeps_only_keys = functools.cache(functools.partial(_keeps_only_keys, model, Shapes(model), context.evaluate))
    attentions = [(node, attention_at(node)) for node in model.graph if kind(node) == ATTENTION]
    causal = [
        node
        for node, item in attentions
        if item.packing and item.packed_queries and item.causal_bias and keeps_only_keys(item.real, item.packing.kept)
    ]
    build = Builder(model)
    for node in causal:
        replace(node.outputs[0], dataclasses.replace(attention_at(node), causal=True).add_to(build))
    return Outcome(len(causal))


def _keeps_only_keys(model: ir.Model, shapes: Shapes, evaluate: Evaluate, keys: ir.Value, kept: ir.Value) -> bool:
    """Whether packing keeps no padding: every position that the graph reads, such as the last token, is a real token.

    If those positions depend on the mask alone, this is tested by running their nodes on every short mask.
    """
    if keys is kept:
        return True
    sources = {source for value in (keys, kept) for source in inputs_behind(value)}
    part, shape = extract(model, [keys, kept]), shapes.of(keys) or ()
    needed = [value for value in model.graph.inputs if any(value.name == own.name for own in part.graph.inputs)]
    if len(sources) != 1 or any(isinstance(dim, int) for dim in shape) or any(shapes.of(v) != shape for v in needed):
        return False
    masks = np.array([row for row in itertools.product(_MASK_VALUES, repeat=_SHORT_LENGTH) if any(row)])
    feed = {value.name or "": masks.astype((value.dtype or ir.DataType.INT64).numpy()) for value in needed}
    try:
        is_key, is_kept = evaluate(part, feed)
    except OnnxpressError:
        return False
    return np.array_equal(is_key, is_kept)


REWRITE = Rewrite("causality", "causal attention", mark_causal)
