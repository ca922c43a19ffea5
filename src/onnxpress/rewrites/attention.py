"""Replace each attention subgraph with one Attention node.

The nodes that split and join the heads are not matched. The new node is wrapped in reshapes and transposes that undo
them, and clean-up then cancels each pair.
"""

from __future__ import annotations

import onnx_ir as ir

from onnxpress.graph.edit import (
    RESHAPES,
    Builder,
    has_one_use,
    kind,
    operand,
    other_operand,
    replace,
    scalar,
    sole_reader,
    sort_and_prune,
    stored_tensor,
)
from onnxpress.graph.shapes import Shapes
from onnxpress.rewrites.attention_bias import Bias, BiasMaker
from onnxpress.rewrites.attention_match import Match, factor_of, match_at, weighs_values
from onnxpress.rewrites.attention_node import Attention
from onnxpress.rewrites.cleanup import clean
from onnxpress.rewrites.layouts import (
    batch_first,
    fold_heads,
    heads_apart,
    join_heads,
    keys_last,
    split_heads,
    unfold_heads,
)
from onnxpress.rewrites.rewrite import Context, Outcome, Rewrite
from onnxpress.rewrites.standard_attention import spell_out_attention


def fuse_attention(model: ir.Model, context: Context) -> Outcome:
    if spell_out_attention(model):
        clean(model, context)
    shapes, found = _find(model)
    for respell in (heads_apart, keys_last, scale_queries):
        if None in found and respell(model):
            sort_and_prune(model)
            clean(model, context)
            shapes, found = _find(model)
    build, matches = Builder(model), [match for match in found if match]
    biases = list(zip(matches, map(BiasMaker(build, shapes, matches, context).make, matches), strict=True))
    results = [(match, _attend(build, match, bias)) for match, bias in biases if bias]
    for match, result in results:
        replace(match.mix.outputs[0], result)
    sort_and_prune(model)
    if results:
        clean(model, context)
    if batch_first(model):
        sort_and_prune(model)
        clean(model, context)
    fused = sum(node.domain != "onnxpress" and node.op_type.endswith("Attention") for node in model.graph)
    reasons = ["their scores are not one matmul plus biases, by row and head"] * (None in found)
    reasons += ["a query that sees no key would get another result"] * (len(results) < len(matches))
    reasons += ["they are fused operators that cannot be taken apart"] * bool(fused)
    keeps_padding = any(bias and bias.keeps_padding for _, bias in biases)
    return Outcome(len(results), len(found) + fused, ", or ".join(reasons), keeps_padding)


def _find(model: ir.Model) -> tuple[Shapes, list[Match | None]]:
    """Return the graph's shapes, and a match or None for each softmax that looks like attention."""
    shapes = Shapes(model)
    return shapes, [match_at(node, shapes) for node in model.graph if kind(node) == "Softmax" and weighs_values(node)]


def _attend(build: Builder, match: Match, bias: Bias) -> ir.Value:
    """Build the Attention node that replaces the match's second matmul."""
    (query, query_scale), (key, key_scale) = (_take_scale(operand(match.scores.matmul, index)) for index in (0, 1))

    def joined(value: ir.Value, perm: list[int], width: int) -> ir.Value:
        split = unfold_heads(build, value, match.heads) if match.folded else value
        return join_heads(build, split, match.heads * width, perm)

    result = Attention(
        joined(query, [0, 2, 1, 3], match.size),
        joined(key, [0, 3, 1, 2], match.size),
        joined(operand(match.mix, 1), [0, 2, 1, 3], match.value_size),
        bias.value,
        bias.real,
        match.heads,
        match.size,
        match.value_size,
        match.scores.scale * query_scale * key_scale,
        causal_bias=bias.is_causal,
        reach=bias.reach,
    ).add_to(build)
    result = split_heads(build, result, match.heads, match.value_size)
    if bias.blind is not None:
        result = build.op("Where", bias.blind, 0.0, result)
    return fold_heads(build, result) if match.folded else result


def _take_scale(value: ir.Value) -> tuple[ir.Value, float]:
    """Remove the scalar factor that some exporters apply to the query or key. Return the result and the factor."""
    reader, current = None, value
    while (node := current.producer()) is not None and has_one_use(current):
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


def scale_queries(model: ir.Model) -> int:
    """Move a per-head scale, as cosine attention learns, from the scores to the queries."""
    # (q @ k) * s == (q * s) @ k, where s is the same for every key
    shapes, build, count = Shapes(model), Builder(model), 0
    for node in reversed(list(model.graph)):
        scores = node.outputs[0]
        scaling = sole_reader(scores, "Mul") if kind(node) == "MatMul" else None
        if scaling is None or any(stored_tensor(value) is not None for value in node.inputs):
            continue
        scale = other_operand(scaling, scores)
        by_head = scalar(scale) is None and (shapes.of(scale) or ())[-2:] == (1, 1)
        if by_head and all((shapes.rank(value) or 0) > 2 for value in node.inputs):
            queries = build.op("Mul", operand(node, 0), scale)
            replace(scaling.outputs[0], build.op("MatMul", queries, operand(node, 1)))
            count += 1
    return count


REWRITE = Rewrite("attention", "attention", fuse_attention)
