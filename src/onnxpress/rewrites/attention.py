"""Recognise attention by its core: a softmax between two products.

How the heads were split and joined is not matched at all. The new node gets views that undo whatever was done,
and clean-up cancels each against its opposite.
"""

from __future__ import annotations

import functools
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxpress.graph.dims import Shape
from onnxpress.graph.edit import (
    Builder,
    attribute,
    kind,
    made_by,
    operand,
    other_operand,
    replace,
    scalar,
    sole_reader,
    tidy,
)
from onnxpress.graph.operators import RESHAPES
from onnxpress.graph.shapes import Shapes
from onnxpress.rewrites.attention_node import Attention
from onnxpress.rewrites.cleanup import clean
from onnxpress.rewrites.masks import HIDDEN, padding_mask
from onnxpress.rewrites.rewrite import Context, Outcome, Rewrite

_MAX_STEPS = 6


@dataclass
class _Match:
    scores: ir.Node  # query @ key
    scale: float = 1.0
    biases: list[ir.Value] = field(default_factory=list)  # four axes each, or fewer that broadcast
    fills: list[ir.Node] = field(default_factory=list)  # Where nodes that put a very low score in place of some


def raise_attention(model: ir.Model, context: Context) -> Outcome:
    shapes, build = Shapes(model), Builder(model)
    candidates = [(node, mix) for node in model.graph if kind(node) == "Softmax" and (mix := _mixing_product(node))]
    found = [
        (match, mix)
        for softmax, mix in candidates
        if (match := _match_scores(operand(softmax, 0), shapes)) and _fits(softmax, match.scores, mix, shapes)
    ]
    # Every bias first becomes a term to add, with four axes, so that it can be run on its own.
    as_term = functools.cache(functools.partial(_as_term, build))
    for match, _ in found:
        fills = [as_term(*(None if scalar(v) is None else v for v in n.inputs[1:]), n.inputs[0]) for n in match.fills]
        heads = _heads(shapes.of(match.scores.outputs[0]) or ())
        match.biases = [_four_axes(build, shapes, bias, heads, match) for bias in (*match.biases, *fills)]
    model.graph.sort()
    shapes = Shapes(model)
    mask_of = functools.cache(lambda bias: padding_mask(model, shapes, bias, context.evaluate))
    masks = [[mask_of(bias) for bias in match.biases] for match, _ in found]
    real_of = functools.cache(functools.partial(_real_tokens, build))
    results = []
    for (match, mix), match_masks in zip(found, masks, strict=True):
        keys = shapes.of(match.scores.outputs[0]) or ()
        mask = next((mask for mask in match_masks if mask and (shapes.of(mask.source) or ())[1] == keys[-1]), None)
        biases = [
            bias
            for bias, its in zip(match.biases, match_masks, strict=True)
            if not (its and its == mask and its.nothing_else)
        ]
        real = real_of(mask.source, mask.padding) if mask else None
        results.append((mix.outputs[0], _build(build, shapes, match, mix, biases, real)))
    for old, new in results:
        replace(old, new)
    tidy(model)
    if found:
        clean(model, context)
    missed = len(found) < len(candidates)
    return Outcome(len(found), len(candidates), "their scores are not one product plus biases" if missed else "")


def _mixing_product(softmax: ir.Node) -> ir.Node | None:
    weights = softmax.outputs[0]
    # SDPA exports replace the NaN of a row with no key to look at; ours never makes one.
    readers = {kind(node): node for node in weights.consumers()}
    if set(readers) == {"IsNaN", "Where"} and len(weights.uses()) == 2 and scalar(readers["Where"].inputs[1]) == 0:
        if readers["Where"].inputs[0] is not readers["IsNaN"].outputs[0]:
            return None
        weights = readers["Where"].outputs[0]
    mix = sole_reader(weights, "MatMul")
    return mix if mix is not None and mix.inputs[0] is weights else None


def _match_scores(value: ir.Value, shapes: Shapes, steps: int = _MAX_STEPS) -> _Match | None:
    node = value.producer()
    if node is None or not steps or sole_reader(value) is None:
        return None
    if kind(node) == "MatMul":
        return _Match(node)
    for index, source in enumerate(node.inputs):
        if source is None or shapes.of(source) != shapes.of(value) or not _passes_scores(node, index):
            continue
        match = _match_scores(source, shapes, steps - 1)
        if match is None:
            continue
        if kind(node) == "Add":
            match.biases.append(other_operand(node, source))
        elif kind(node) == "Where":
            match.fills.append(node)
        elif match.biases or match.fills:  # a scale after a bias scales the bias too
            return None
        else:
            match.scale *= _factor(node, source) or 1.0
        return match
    return None


def _passes_scores(node: ir.Node, index: int) -> bool:
    if kind(node) == "Where":
        return index > 0 and (scalar(node.inputs[3 - index]) or 0) < HIDDEN
    return kind(node) == "Add" or _factor(node, operand(node, index)) is not None


def _factor(node: ir.Node, source: ir.Value) -> float | None:
    """What `node` multiplies `source` by, if that is a positive constant."""
    if kind(node) not in ("Mul", "Div") or (kind(node) == "Div" and node.inputs[0] is not source):
        return None
    number = scalar(other_operand(node, source))
    return None if number is None or number <= 0 else number if kind(node) == "Mul" else 1 / number


def _fits(softmax: ir.Node, scores: ir.Node, mix: ir.Node, shapes: Shapes) -> bool:
    query, key, value = (shapes.of(item) for item in (*scores.inputs, mix.inputs[1]))
    if not query or not key or not value or len(query) not in (3, 4) or softmax.outputs[0].dtype != ir.DataType.FLOAT:
        return False
    sizes = (query[-1], value[-1], query[1] if len(query) == 4 else 1)
    return (
        attribute(softmax, "axis", -1) in (-1, len(query) - 1)
        and query[:-2] == key[:-2] == value[:-2]
        and all(isinstance(size, int) for size in sizes)
    )


def _heads(scores: Shape) -> int:
    """With three axes, the heads are folded into the batch."""
    if len(scores) == 4:
        return int(str(scores[1]))
    return 1 if isinstance(scores[0], int) else scores[0].factor


def _as_term(build: Builder, if_true: ir.Value | None, if_false: ir.Value | None, flags: ir.Value) -> ir.Value:
    return build.op("Where", flags, if_true or 0.0, if_false or 0.0)


def _unfold_heads(build: Builder, value: ir.Value, heads: int) -> ir.Value:
    target = build.op("Concat", [-1, heads], build.op("Gather", build.op("Shape", value), [1, 2]), axis=0)
    return build.op("Reshape", value, target)


def _four_axes(build: Builder, shapes: Shapes, bias: ir.Value, heads: int, match: _Match) -> ir.Value:
    where = made_by(bias, "Where") if shapes.of(bias) is None else None  # a fill, which `shapes` has not seen
    shape = shapes.of(where.inputs[0] if where else bias) or ()
    if len(shape) == 3 and shape[0] != 1 and shapes.rank(match.scores.outputs[0]) == 3:
        return _unfold_heads(build, bias, heads)
    return bias if len(shape) == 4 else build.op("Unsqueeze", bias, list(range(4 - len(shape))))


def _real_tokens(build: Builder, source: ir.Value, padding: int) -> ir.Value:
    flags = source if source.dtype == ir.DataType.BOOL else build.cast(source, ir.DataType.BOOL)
    return build.op("Not", flags) if padding else flags


def _take_scale(value: ir.Value) -> tuple[ir.Value, float]:
    """`value` without the scalar that some exporters apply to the query or the key, and that scalar."""
    reader, current = None, value
    while (node := current.producer()) is not None and sole_reader(current):
        for source in node.inputs[:2]:
            if source is not None and (factor := _factor(node, source)) is not None:
                if reader is None:
                    return source, factor
                reader.replace_input_with(0, source)
                return value, factor
        if kind(node) not in (*RESHAPES, "Transpose"):
            break
        reader, current = node, operand(node, 0)
    return value, 1.0


def _build(
    build: Builder, shapes: Shapes, match: _Match, mix: ir.Node, biases: list[ir.Value], real: ir.Value | None
) -> ir.Value:
    scores = shapes.of(match.scores.outputs[0]) or ()
    heads, folded = _heads(scores), len(scores) == 3
    size, value_size = (int(str((shapes.of(item) or ())[-1])) for item in (match.scores.inputs[0], mix.inputs[1]))
    (query, query_scale), (key, key_scale) = (_take_scale(operand(match.scores, index)) for index in (0, 1))

    def joined(value: ir.Value, perm: list[int], width: int) -> ir.Value:
        split = _unfold_heads(build, value, heads) if folded else value
        return build.op("Reshape", build.op("Transpose", split, perm=perm), [0, 0, heads * width])

    unexpanded = [_before_expand(shapes, bias) for bias in biases]
    result = Attention(
        joined(query, [0, 2, 1, 3], size),
        joined(key, [0, 3, 1, 2], size),
        joined(operand(mix, 1), [0, 2, 1, 3], value_size),
        functools.reduce(functools.partial(build.op, "Add"), unexpanded) if unexpanded else None,
        real,
        heads,
        size,
        value_size,
        match.scale * query_scale * key_scale,
    ).add_to(build)
    result = build.op("Transpose", build.op("Reshape", result, [0, 0, heads, value_size]), perm=[0, 2, 1, 3])
    if not folded:
        return result
    target = build.op("Concat", [-1], build.op("Gather", build.op("Shape", result), [2, 3]), axis=0)
    return build.op("Reshape", result, target)


def _before_expand(shapes: Shapes, bias: ir.Value) -> ir.Value:
    expand = made_by(bias, "Expand")
    return operand(expand, 0) if expand and shapes.rank(expand.inputs[0]) == 4 else bias


REWRITE = Rewrite("attention", raise_attention)
