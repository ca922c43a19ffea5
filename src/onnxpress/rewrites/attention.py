"""Put one node in place of each attention.

How the heads were split and joined is not matched at all. The new node gets views that undo whatever was done,
and clean-up cancels each against its opposite.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from onnxpress.graph.edit import Builder, constant, kind, made_by, operand, replace, sole_reader, tidy
from onnxpress.graph.operators import RESHAPES
from onnxpress.graph.shapes import Shapes
from onnxpress.rewrites.attention_match import Match, factor_of, match_at, weighs_values
from onnxpress.rewrites.attention_node import Attention
from onnxpress.rewrites.cleanup import clean
from onnxpress.rewrites.layouts import batch_first, fold_heads, heads_apart, keys_last, unfold_heads
from onnxpress.rewrites.masks import leaves_a_key, padding_mask
from onnxpress.rewrites.query_scales import scale_queries
from onnxpress.rewrites.rewrite import Context, Outcome, Rewrite
from onnxpress.rewrites.standard_attention import spell_out_attention

_LOWEST = float(np.finfo(np.float32).min)


def raise_attention(model: ir.Model, context: Context) -> Outcome:
    if spell_out_attention(model):
        clean(model, context)
    shapes, found = _find(model)
    for respell in (heads_apart, keys_last, scale_queries):
        if None in found and respell(model):
            tidy(model)
            clean(model, context)
            shapes, found = _find(model)
    build, matches = Builder(model), [match for match in found if match]
    op = functools.cache(build.op)  # layers that share a mask share what is made of it, which is then probed once
    terms = [_terms(op, build, shapes, match) for match in matches]
    model.graph.sort()
    raiser = _Raiser(build, Shapes(model), context)
    results = [
        (match, raiser.result(match, biases))
        for match, biases in zip(matches, terms, strict=True)
        if not (context.why_keep_padding and raiser.hides_queries(biases))
    ]
    for match, result in results:
        replace(match.mix.outputs[0], result)
    tidy(model)
    if results:
        clean(model, context)
    if batch_first(model):
        tidy(model)
        clean(model, context)
    fused = sum(node.domain != "onnxpress" and node.op_type.endswith("Attention") for node in model.graph)
    reasons = ["their scores are not one product plus biases, by row and head"] * (None in found)
    reasons += ["what they give at padded positions was to be kept"] * (len(results) < len(matches))
    reasons += ["they are fused operators that cannot be taken apart"] * bool(fused)
    return Outcome(len(results), len(found) + fused, ", or ".join(reasons))


def _find(model: ir.Model) -> tuple[Shapes, list[Match | None]]:
    """For each softmax that looks like attention, its match if it has one."""
    shapes = Shapes(model)
    return shapes, [match_at(node, shapes) for node in model.graph if kind(node) == "Softmax" and weighs_values(node)]


def _terms(op: Callable[..., ir.Value], build: Builder, shapes: Shapes, match: Match) -> list[ir.Value]:
    """Every bias and fill as a term to add, with four axes, so that it can be run on its own."""
    terms = [
        (bias if factor == 1 else op("Mul", bias, factor), shapes.of(bias) or ())
        for bias, factor in match.scores.biases
        if _only_number(bias) != 0
    ]
    for fill in match.scores.fills:
        number = fill.number if fill.number == -math.inf else max(fill.number, _LOWEST)
        numbers = (number, 0.0) if fill.when else (0.0, number)
        terms.append((op("Where", fill.condition, *numbers), shapes.of(fill.condition) or ()))
    results = []
    for term, shape in terms:
        if match.folded and len(shape) == 3 and shape[0] != 1:
            results.append(unfold_heads(build, term, match.heads))
        else:
            results.append(term if len(shape) == 4 else op("Unsqueeze", term, tuple(range(4 - len(shape)))))
    return results


def _only_number(value: ir.Value) -> float | None:
    """The number that fills `value`, if one does. An image model's mask hides nothing, but is built all the same."""
    if (numbers := constant(value)) is not None:
        return float(numbers.flat[0]) if numbers.size and (numbers == numbers.flat[0]).all() else None
    node = made_by(value, "Expand", "Where")
    first = _only_number(operand(node, 0)) if node else None
    if node is None or first is None or kind(node) == "Expand":
        return first
    return _only_number(operand(node, 1 if first else 2))


class _Raiser:
    def __init__(self, build: Builder, shapes: Shapes, context: Context) -> None:
        self._build, self._shapes = build, shapes
        self._mask_of = functools.cache(functools.partial(padding_mask, build.model, shapes, context.evaluate))
        self._leaves_a_key = functools.cache(functools.partial(leaves_a_key, build.model, shapes, context.evaluate))
        self._real_tokens = functools.cache(functools.partial(_real_tokens, build))

    def hides_queries(self, biases: list[ir.Value]) -> bool:
        """Such a query sees no key. What the original gives there is an accident of how it hid them."""
        return any(mask and mask.hides_queries for mask in map(self._mask_of, biases))

    def result(self, match: Match, biases: list[ir.Value]) -> ir.Value:
        """What takes the place of the match's second product."""
        build, masks = self._build, {bias: self._mask_of(bias) for bias in biases}
        keys = (match.batch, match.length)
        mask = next((mask for mask in masks.values() if mask and self._shapes.of(mask.source) == keys), None)
        if mask is not None and mask.nothing_else:
            biases = [bias for bias in biases if masks[bias] != mask]
        terms = [_before_expand(self._shapes, bias) for bias in biases]
        bias = functools.reduce(functools.partial(build.op, "Add"), terms) if terms else None
        blind = None
        if match.guarded and not all(self._leaves_a_key(term, mask) for term in biases):
            every_term = functools.reduce(functools.partial(build.op, "Add"), masks)
            blind = build.op("Equal", build.reduce("ReduceMax", every_term, -1), -math.inf)
        if bias is not None and (match.guarded or len(terms) > 1):  # the softmax must not meet only minus infinity
            bias = build.op("Max", bias, _LOWEST)
        result = _attend(build, match, bias, self._real_tokens(mask.source, mask.padding) if mask else None)
        if blind is not None:
            result = build.op("Where", blind, 0.0, result)
        return fold_heads(build, result) if match.folded else result


def _attend(build: Builder, match: Match, bias: ir.Value | None, real: ir.Value | None) -> ir.Value:
    """As [batch, heads, queries, value_size]."""
    (query, query_scale), (key, key_scale) = (_take_scale(operand(match.scores.product, index)) for index in (0, 1))

    def joined(value: ir.Value, perm: list[int], width: int) -> ir.Value:
        split = unfold_heads(build, value, match.heads) if match.folded else value
        return build.op("Reshape", build.op("Transpose", split, perm=perm), [0, 0, match.heads * width])

    result = Attention(
        joined(query, [0, 2, 1, 3], match.size),
        joined(key, [0, 3, 1, 2], match.size),
        joined(operand(match.mix, 1), [0, 2, 1, 3], match.value_size),
        bias,
        real,
        match.heads,
        match.size,
        match.value_size,
        match.scores.scale * query_scale * key_scale,
    ).add_to(build)
    return build.op("Transpose", build.op("Reshape", result, [0, 0, match.heads, match.value_size]), perm=[0, 2, 1, 3])


def _real_tokens(build: Builder, source: ir.Value, padding: int) -> ir.Value:
    flags = source if source.dtype == ir.DataType.BOOL else build.cast(source, ir.DataType.BOOL)
    return build.op("Not", flags) if padding else flags


def _take_scale(value: ir.Value) -> tuple[ir.Value, float]:
    """`value` without the scalar that some exporters apply to the query or the key, and that scalar."""
    reader, current = None, value
    while (node := current.producer()) is not None and sole_reader(current) and len(current.uses()) == 1:
        for source in node.inputs[:2]:
            if source is not None and (factor := factor_of(node, source)) is not None:
                if reader is None:
                    return source, factor
                reader.replace_input_with(0, source)
                return value, factor
        if kind(node) not in (*RESHAPES, "Transpose"):
            break
        reader, current = node, operand(node, 0)
    return value, 1.0


def _before_expand(shapes: Shapes, bias: ir.Value) -> ir.Value:
    expand = made_by(bias, "Expand")
    return operand(expand, 0) if expand and shapes.rank(expand.inputs[0]) == 4 else bias


REWRITE = Rewrite("attention", raise_attention)
