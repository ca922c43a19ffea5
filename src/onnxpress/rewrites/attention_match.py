"""Find attention by its core: a softmax between two matmuls."""

from __future__ import annotations

import math
from dataclasses import dataclass, field, replace

import onnx_ir as ir

from onnxpress.graph import dims
from onnxpress.graph.dims import Dim
from onnxpress.graph.edit import RESHAPES, attribute, kind, operand, other_operand, scalar, sole_reader, stored_tensor
from onnxpress.graph.shapes import Shapes
from onnxpress.rewrites.masks.expressions import HIDDEN

_MAX_STEPS = 6


@dataclass(frozen=True)
class Fill:
    """A masked fill: `number` replaces each score where the condition `value` equals `when`."""

    value: ir.Value
    when: bool
    number: float


@dataclass(frozen=True)
class Addend:
    value: ir.Value
    factor: float


ScoreChange = Fill | Addend


@dataclass
class Scores:
    """The softmax's input: a scaled matmul, followed by the masks and biases in `steps`."""

    matmul: ir.Node  # query @ key
    scale: float = 1.0
    steps: list[ScoreChange] = field(default_factory=list)

    def times(self, factor: float) -> Scores | None:
        steps = [
            replace(step, number=step.number * factor)
            if isinstance(step, Fill)
            else Addend(step.value, step.factor * factor)
            for step in self.steps
        ]
        hides = all(step.number < HIDDEN for step in steps if isinstance(step, Fill))
        return Scores(self.matmul, self.scale * factor, steps) if hides else None


@dataclass(frozen=True)
class Match:
    scores: Scores
    mix: ir.Node  # weights @ value
    guarded: bool  # a query whose scores are all minus infinity gets zeros, not NaN
    folded: bool  # the tensors have three axes, with the heads folded into the batch
    batch: Dim
    queries: Dim
    length: Dim  # the number of keys
    heads: int
    size: int
    value_size: int


def weighs_values(softmax: ir.Node) -> bool:
    """Whether the softmax looks like attention of any kind: its weights soon reach a matmul with other activations."""
    nodes = [softmax]
    for _ in range(_MAX_STEPS):
        nodes = [reader for node in nodes for reader in node.successors()]
        if any(kind(node) in ("MatMul", "Einsum") and not any(map(stored_tensor, node.inputs)) for node in nodes):
            return True
        nodes = [node for node in nodes if kind(node) in (*RESHAPES, "Transpose", "Where", "Mul", "Slice", "Cast")]
    return False


def _mixing(softmax: ir.Node) -> tuple[ir.Node, Fill | None] | None:
    """Return the `weights @ value` matmul, and any mask that zeroes weights before it. SDPA's NaN guard is skipped."""
    weights, zeros = softmax.outputs[0], None
    readers = {kind(node): node for node in weights.consumers()}
    if "Where" in readers and len(weights.uses()) == len(readers) and not weights.is_graph_output():
        zeros = _fill(readers["Where"], list(readers["Where"].inputs).index(weights))
        if zeros is None or zeros.number != 0:
            return None
        guard = readers.get("IsNaN")
        if len(readers) != 1 + bool(guard) or (guard and zeros != Fill(guard.outputs[0], True, 0)):
            return None
        weights, zeros = readers["Where"].outputs[0], None if guard else zeros
    mix = sole_reader(weights, "MatMul")
    return (mix, zeros) if mix is not None and mix.inputs[0] is weights and mix.inputs[1] is not weights else None


def match_at(softmax: ir.Node, shapes: Shapes) -> Match | None:
    scores, mixing = _scores(operand(softmax, 0), shapes, _MAX_STEPS), _mixing(softmax)
    if scores is None or mixing is None or softmax.outputs[0].dtype != ir.DataType.FLOAT:
        return None
    mix, zeros = mixing
    if zeros is not None:
        # Zeroing keys that are already masked changes only a fully masked query, just as the NaN guard does.
        hiding = [step for step in scores.steps if isinstance(step, Fill) and replace(step, number=0) == zeros]
        if not hiding:
            return None
        scores.steps[scores.steps.index(hiding[0])] = replace(zeros, number=-math.inf)
    query, key, value = (shapes.of(item) or () for item in (*scores.matmul.inputs, mix.inputs[1]))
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
    return Match(scores, mix, guarded, folded, batch, query[-2], key[-1], heads, size, value_size)


def factor_of(node: ir.Node, source: ir.Value) -> float | None:
    """Return the positive constant by which a Mul or Div node scales `source`, else None."""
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
        if source is None or shapes.of(source) != shapes.of(value):
            continue
        fill, factor = _fill(node, index), factor_of(node, source)
        adds = kind(node) == "Add" or (kind(node) == "Sub" and index == 0)
        passes = adds or factor is not None or (fill is not None and fill.number < HIDDEN)
        scores = _scores(source, shapes, steps - 1) if passes else None
        if scores is None:
            continue
        if factor is not None:
            return scores.times(factor)
        if fill is not None:
            scores.steps.append(fill)
        else:
            scores.steps.append(Addend(other_operand(node, source), 1.0 if kind(node) == "Add" else -1.0))
        return scores
    return None


def _fill(node: ir.Node, index: int) -> Fill | None:
    """Return the masked fill that `node` applies to its input `index`, if it is a Where with a scalar branch."""
    number = scalar(node.inputs[3 - index]) if kind(node) == "Where" and index else None
    return None if number is None else Fill(operand(node, 0), index == 2, number)
