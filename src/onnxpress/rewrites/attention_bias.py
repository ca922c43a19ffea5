"""Combine the masks and biases on an attention's scores into one additive bias, and separate out the padding mask.

The hard case is a "blind" query, for which every key is masked. Its result depends on how the original model masks:
uniform weights after a fill, the usual weights after a small additive mask, and zeros after a guard against NaN.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxpress.graph.edit import Builder, constant, kind, made_by, operand
from onnxpress.graph.shapes import Shapes
from onnxpress.rewrites.attention_match import Addend, Fill, Match, ScoreChange
from onnxpress.rewrites.layouts import unfold_heads
from onnxpress.rewrites.masks.bounds import Assumed, Keys, bounds
from onnxpress.rewrites.masks.expressions import Expression, Operation, Reader
from onnxpress.rewrites.masks.padding import (
    build_expression,
    find_padding,
    is_always,
    is_causal,
    is_visible,
    reach_of,
)
from onnxpress.rewrites.rewrite import Context

_LOWEST = float(np.finfo(np.float32).min)
_ABSORBING = -1e12  # in fp32 this absorbs any score added to it, so adding it equals a masked fill
_ANYWHERE: list[Assumed] = [{}]


@dataclass(frozen=True)
class Bias:
    value: ir.Value | None  # broadcasts to [batch, heads, queries, keys]
    real: ir.Value | None  # bool [batch, keys], false at padding, which gets no weight and can be skipped
    blind: ir.Value | None  # true at fully masked queries whose result must be zeros
    is_causal: bool  # among non-padding tokens, `value` is only a causal mask
    keeps_padding: bool  # `real` is None only because padded positions must keep their values
    reach: tuple[int, int] | None = None  # the sliding window; see `Attention.reach`


class BiasMaker:
    """Builds each attention's bias. Layers that share a mask share the nodes that are built from it."""

    def __init__(self, build: Builder, shapes: Shapes, matches: Sequence[Match], context: Context) -> None:
        self._build, self._context, self._op = build, context, functools.cache(build.op)
        self._steps = {match.mix: self._with_four_axes(match, shapes) for match in matches}
        build.model.graph.sort()
        self._shapes = Shapes(build.model)
        self._reader = functools.cache(functools.partial(Reader, self._shapes, context.binary_inputs))
        self._reach = functools.cache(lambda bias, padding: reach_of(bias, padding.between_real_tokens()))
        self._real = functools.cache(self._real_tokens)

    def make(self, match: Match) -> Bias | None:
        """Build the match's bias. Return None if that would change a fully masked query's result where it matters."""
        steps, reader = self._steps[match.mix], self._reader(match.batch, match.queries, match.length)
        whole, context = _expression(reader, steps), self._context
        found = find_padding(whole, context.binary_inputs)
        sees_a_key = functools.partial(_sees_a_key, whole, match.queries == match.length)
        found = found if found and sees_a_key(found.between_real_tokens()) else None
        if found is not None and not context.exact_at_padding:
            cases = found.between_real_tokens()
            steps = [step for step in steps if not is_always(0, _expression(reader, [step]), Keys.ALL, cases)]
            value = self._composed(_absorbing(reader, steps) or steps)
            if value is not None and (match.guarded or len(steps) > 1):  # a padded query must not give NaN
                value = self._op("Max", value, _LOWEST)
            reach = None if value is None else self._reach(whole, found)
            return Bias(value, self._real(found.is_real), None, is_causal(whole, cases), False, reach)
        exact = _absorbing(reader, steps)
        if exact is None and not sees_a_key(_ANYWHERE):
            return None
        value = self._composed(steps if exact is None else exact)
        blind = None
        if match.guarded and value is not None and bounds(whole, Keys.ALL, {})[0] == -math.inf:
            blind = None if sees_a_key(_ANYWHERE) else self._all_minus_infinity(value)
        # Padded keys can still be skipped if only an all-padding row can be fully masked. That row is computed whole.
        can_skip = found is not None and not context.why_keep_padding
        if can_skip and found is not None and is_visible(whole, Keys.ALL, found.at_real_keys()):
            return Bias(value, self._real(found.is_real), blind, False, False)
        return Bias(value, None, blind, False, can_skip)

    def _real_tokens(self, is_real: Expression) -> ir.Value:
        build = self._build
        real = build_expression(build, is_real)
        if not self._context.exact_at_padding:
            return real
        count = build.reduce("ReduceMax", build.cast(real, ir.DataType.INT64), 1)
        return build.op("Or", real, build.op("Equal", count, 0))

    def _all_minus_infinity(self, bias: ir.Value) -> ir.Value:
        return self._build.op("Equal", self._build.reduce("ReduceMax", bias, -1), -math.inf)

    def _with_four_axes(self, match: Match, shapes: Shapes) -> list[ScoreChange]:
        def widened(value: ir.Value, shape: Sequence[object]) -> ir.Value:
            if match.folded and len(shape) == 3 and shape[0] != 1:
                return unfold_heads(self._build, value, match.heads)
            return value if len(shape) == 4 else self._op("Unsqueeze", value, tuple(range(4 - len(shape))))

        steps: list[ScoreChange] = []
        for step in match.scores.steps:
            shape = shapes.of(step.value) or ()
            if isinstance(step, Fill):
                number = step.number if step.number == -math.inf else max(step.number, _LOWEST)
                steps.append(Fill(widened(step.value, shape), step.when, number))
            elif _only_number(step.value) != 0:
                scaled = step.value if step.factor == 1 else self._op("Mul", step.value, step.factor)
                steps.append(Addend(widened(scaled, shape), 1))
        return steps

    def _composed(self, steps: Sequence[ScoreChange]) -> ir.Value | None:
        result: ir.Value | None = None
        for step in steps:
            expand = made_by(step.value, "Expand")
            value = operand(expand, 0) if expand and self._shapes.rank(expand.inputs[0]) == 4 else step.value
            if isinstance(step, Addend):
                result = value if result is None else self._op("Add", result, value)
            else:
                branches = (step.number, 0.0 if result is None else result)
                result = self._op("Where", value, *(branches if step.when else branches[::-1]))
        return result


def _expression(reader: Reader, steps: Sequence[ScoreChange]) -> Expression:
    result: Expression = 0.0
    for step in steps:
        if isinstance(step, Addend):
            result = Operation("Add", (result, reader.bias(step.value)), ir.DataType.FLOAT)
        else:
            branches = (step.number, result) if step.when else (result, step.number)
            result = Operation("Where", (reader.bias(step.value), *branches), ir.DataType.FLOAT)
    return result


def _sees_a_key(bias: Expression, is_square: bool, cases: list[Assumed]) -> bool:
    return is_visible(bias, Keys.ALL, cases) or (is_square and is_visible(bias, Keys.DIAGONAL, cases))


def _absorbing(reader: Reader, steps: Sequence[ScoreChange]) -> list[ScoreChange] | None:
    """Lower the fill values until adding them equals filling. Return None if a fully masked query would change."""
    numbers = {step.number for step in steps if isinstance(step, Fill)}
    if max(numbers, default=-math.inf) <= _ABSORBING:
        return list(steps)
    first = next(index for index, step in enumerate(steps) if isinstance(step, Fill))
    fills = [dataclasses.replace(step, number=_ABSORBING) for step in steps[first:] if isinstance(step, Fill)]
    is_even = len(numbers) == 1 and first + len(fills) == len(steps)
    if is_even and is_visible(_expression(reader, steps[:first]), Keys.ALL, _ANYWHERE):
        return [*steps[:first], *fills]
    return None


def _only_number(value: ir.Value) -> float | None:
    """Return the number that fills all of `value`, if any. Image models often build a mask that is all zeros."""
    if (numbers := constant(value)) is not None:
        return float(numbers.flat[0]) if numbers.size and (numbers == numbers.flat[0]).all() else None
    node = made_by(value, "Expand", "Where")
    first = _only_number(operand(node, 0)) if node else None
    if node is None or first is None or kind(node) == "Expand":
        return first
    return _only_number(operand(node, 1 if first else 2))
