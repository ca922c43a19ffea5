"""Find attention by its core: a softmax between two products."""

from __future__ import annotations

from dataclasses import dataclass, field

import onnx_ir as ir

from onnxpress.graph import dims
from onnxpress.graph.dims import Dim
from onnxpress.graph.edit import attribute, kind, operand, other_operand, scalar, sole_reader
from onnxpress.graph.shapes import Shapes
from onnxpress.rewrites.masks import HIDDEN

_MAX_STEPS = 6


@dataclass
class Scores:
    """What the softmax reads."""

    product: ir.Node  # query @ key
    scale: float = 1.0
    biases: list[ir.Value] = field(default_factory=list)
    fills: list[ir.Node] = field(default_factory=list)  # Where nodes that put a very low score in place of some


@dataclass(frozen=True)
class Match:
    scores: Scores
    mix: ir.Node  # weights @ value
    guarded: bool  # a query whose keys are all at minus infinity gets zeros, not NaN
    folded: bool  # there are three axes, with the heads folded into the batch
    batch: Dim
    length: Dim  # of the keys
    heads: int
    size: int
    value_size: int


def mixing_product(softmax: ir.Node) -> ir.Node | None:
    """The product that reads the softmax's weights, straight away or after SDPA's guard against NaN."""
    weights = softmax.outputs[0]
    readers = {kind(node): node for node in weights.consumers()}
    if set(readers) == {"IsNaN", "Where"} and len(weights.uses()) == 2 and not weights.is_graph_output():
        flags, fill, _ = readers["Where"].inputs
        if flags is not readers["IsNaN"].outputs[0] or scalar(fill) != 0:
            return None
        weights = readers["Where"].outputs[0]
    mix = sole_reader(weights, "MatMul")
    return mix if mix is not None and mix.inputs[0] is weights and mix.inputs[1] is not weights else None


def match_at(softmax: ir.Node, mix: ir.Node, shapes: Shapes) -> Match | None:
    scores = _scores(operand(softmax, 0), shapes, _MAX_STEPS)
    if scores is None or softmax.outputs[0].dtype != ir.DataType.FLOAT:
        return None
    query, key, value = (shapes.of(item) or () for item in (*scores.product.inputs, mix.inputs[1]))
    if len(query) not in (3, 4) or not query[:-2] == key[:-2] == value[:-2]:
        return None
    if attribute(softmax, "axis", -1) not in (-1, len(query) - 1):
        return None
    folded, batch, heads, size, value_size = len(query) == 3, query[0], query[1], query[-1], value[-1]
    if folded:
        heads = 1 if isinstance(batch, int) else batch.factor
        batch = dims.quotient(batch, heads) or batch
    if not (isinstance(heads, int) and isinstance(size, int) and isinstance(value_size, int)):
        return None
    guarded = mix.inputs[0] is not softmax.outputs[0]
    return Match(scores, mix, guarded, folded, batch, key[-1], heads, size, value_size)


def factor_of(node: ir.Node, source: ir.Value) -> float | None:
    """What `node` multiplies `source` by, if that is a positive constant."""
    if kind(node) not in ("Mul", "Div") or (kind(node) == "Div" and node.inputs[0] is not source):
        return None
    number = scalar(other_operand(node, source))
    if number is None or number <= 0:
        return None
    return number if kind(node) == "Mul" else 1 / number


def _scores(value: ir.Value, shapes: Shapes, steps: int) -> Scores | None:
    node = value.producer()
    if node is None or not steps or sole_reader(value) is None or None in map(shapes.of, node.inputs):
        return None
    if kind(node) == "MatMul":
        return Scores(node)
    for index, source in enumerate(node.inputs):
        if source is None or shapes.of(source) != shapes.of(value) or not _passes_scores(node, index):
            continue
        scores = _scores(source, shapes, steps - 1)
        if scores is None:
            continue
        if kind(node) == "Add":
            scores.biases.append(other_operand(node, source))
        elif kind(node) == "Where":
            scores.fills.append(node)
        elif scores.biases or scores.fills:  # a scale after a bias scales the bias too
            return None
        else:
            scores.scale *= factor_of(node, source) or 1.0
        return scores
    return None


def _passes_scores(node: ir.Node, index: int) -> bool:
    if kind(node) == "Where":
        return index > 0 and (scalar(node.inputs[3 - index]) or 0) < HIDDEN
    return kind(node) == "Add" or factor_of(node, operand(node, index)) is not None
