"""Mark packed attention whose bias only hides later tokens, so that a kernel can do without the bias."""

from __future__ import annotations

import dataclasses
import functools

import numpy as np
import onnx_ir as ir

from onnxpress.errors import OnnxpressError
from onnxpress.graph.edit import Builder, kind, replace, tidy
from onnxpress.graph.extract import extract, inputs_behind
from onnxpress.graph.operators import ATTENTION
from onnxpress.graph.shapes import Shapes
from onnxpress.rewrites.attention_node import attention_at
from onnxpress.rewrites.masks import HIDDEN, MASK_KINDS, can_probe, reach_of, some_masks
from onnxpress.rewrites.rewrite import Context, Evaluate, Outcome, Rewrite

_SHORT_LENGTH = 13


def mark_causal(model: ir.Model, context: Context) -> Outcome:
    is_causal = functools.cache(functools.partial(_is_causal, model, Shapes(model), context.evaluate))
    attentions = [(node, attention_at(node)) for node in model.graph if kind(node) == ATTENTION]
    causal = [
        node
        for node, item in attentions
        if item.packing and item.packed_queries and item.bias and is_causal(item.bias, item.real, item.packing.kept)
    ]
    build = Builder(model)
    for node in causal:
        replace(node.outputs[0], dataclasses.replace(attention_at(node), causal=True).add_to(build))
    tidy(model)
    return Outcome(len(causal))


def _is_causal(
    model: ir.Model, shapes: Shapes, evaluate: Evaluate, bias: ir.Value, keys: ir.Value, kept: ir.Value
) -> bool:
    """Learnt by running the nodes that make the bias. No padded token may be kept: it would be a query but no key."""
    sources = {source for value in (bias, keys, kept) for source in inputs_behind(value)}
    if len(sources) != 1 or not can_probe(bias):
        return False
    mask, part = sources.pop(), extract(model, list(dict.fromkeys([bias, keys, kept])))
    reach, inputs = reach_of(bias, mask), [value for value in model.graph.inputs if value.const_value is None]
    needed = [value for value in inputs if any(value.name == own.name for own in part.graph.inputs)]
    if reach is None or any(shapes.of(value) != shapes.of(keys) for value in needed):
        return False
    # A window shows only beyond its size, which is among the constants.
    for real in (some_masks(range(MASK_KINDS), _SHORT_LENGTH), np.ones((1, max(reach, 1)), bool)):
        feed = {value.name or "": real.astype((value.dtype or ir.DataType.INT64).numpy()) for value in needed}
        try:
            values, *flags = evaluate(part, feed)
        except OnnxpressError:
            return False
        earlier = np.tri(real.shape[1], dtype=bool)
        right = np.where(earlier, values == 0, values < HIDDEN) | ~(real[:, None, :, None] & real[:, None, None, :])
        if not right.all() or not all(np.array_equal(item, real) for item in flags):
            return False
    return True


REWRITE = Rewrite("causal attention", mark_causal)
