"""Bound a mask's formula by interval arithmetic that also tracks the order of query and key positions."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxpress.graph import dims
from onnxpress.rewrites.masks.expressions import (
    SCORE,
    Expression,
    MaskRole,
    Operation,
    Span,
    Token,
    Unknown,
    moved,
    token_roles,
)

_LARGEST_SCORE = 1000.0
Assumed = Mapping[Expression, Span]


class Keys(enum.Enum):
    """The keys to consider, by their position relative to the query."""

    ALL, BEFORE, DIAGONAL, AFTER = range(4)


@dataclass(frozen=True)
class _Number:
    """An interval `[low, high]` plus `u * U + v * V`, where U and V are arbitrary non-negative integers.

    Positions are written in U and V, so that their difference keeps what is known of their order.
    """

    low: float
    high: float
    u: float = 0
    v: float = 0

    @property
    def span(self) -> Span:
        slopes = (self.u, self.v)
        return -math.inf if min(slopes) < 0 else self.low, math.inf if max(slopes) > 0 else self.high

    def __add__(self, other: _Number) -> _Number:
        low, high = self.low + other.low, self.high + other.high
        low, high = -math.inf if math.isnan(low) else low, math.inf if math.isnan(high) else high
        return _Number(low, high, self.u + other.u, self.v + other.v)

    def __neg__(self) -> _Number:
        return _Number(-self.high, -self.low, -self.u, -self.v)


_ANY, _EITHER, _U = _Number(-math.inf, math.inf), _Number(0, 1), _Number(0, 0, u=1)
_POSITIONS = {  # (query position, key position)
    Keys.ALL: (_U, _Number(0, 0, v=1)),
    Keys.BEFORE: (_Number(1, 1, 1, 1), _U),
    Keys.DIAGONAL: (_U, _U),
    Keys.AFTER: (_U, _Number(1, 1, 1, 1)),
}


def bounds(expression: Expression, keys: Keys, assumed: Assumed, distance: Span | None = None) -> Span:
    """Return the range of `expression` over all inputs for which each part in `assumed` lies within its span.

    `distance` restricts the keys before or after the query to that range of distances from it.
    """
    positions = _POSITIONS[keys]
    if distance is not None:
        further = _Number(*distance, u=1)
        positions = (further, _U) if keys is Keys.BEFORE else (_U, further)

    @functools.cache
    def evaluate(part: Expression) -> _Number:
        if isinstance(part, float):
            return _Number(part, part)
        if part in assumed:
            return _Number(*assumed[part])
        if isinstance(part, MaskRole):
            return _Number(0, math.inf) if part is MaskRole.ROW else positions[part is MaskRole.KEY]
        if isinstance(part, dims.Symbolic):
            return _Number(0, math.inf) if dims.is_length(part) else _ANY
        if isinstance(part, Token):
            return _EITHER if part.source.dtype == ir.DataType.BOOL else _ANY
        if isinstance(part, Unknown):
            spans = {Keys.BEFORE: part.before, Keys.DIAGONAL: part.diagonal, Keys.AFTER: part.after}
            return _Number(*spans[keys]) if keys in spans else _hull(list(spans.values()))
        if keys is Keys.DIAGONAL and part.operator in ("Equal", "Sub", "Xor") and _same_but_for_role(*part.arguments):
            return _Number(*[float(part.operator == "Equal")] * 2)
        return _apply(part, [evaluate(argument) for argument in part.arguments])

    return evaluate(expression).span


def _same_but_for_role(left: Expression, right: Expression) -> bool:
    return token_roles(left) is not None and moved(left, MaskRole.KEY) == moved(right, MaskRole.KEY)


def _apply(operation: Operation, numbers: Sequence[_Number]) -> _Number:
    operator, first, last = operation.operator, numbers[0], numbers[-1]
    if operator == "Cast":
        return _cast(first, operation.dtype)
    if operator == "Where":
        low, high = _truth(first).span
        return numbers[1] if low else last if not high else _hull([numbers[1].span, last.span])
    if operator == "Div" and operation.dtype == ir.DataType.FLOAT and last.span[0] > 0:
        return _product(first, _Number(1 / last.span[1], 1 / last.span[0]))
    if operator in _UNARY:
        return _UNARY[operator](first)
    if operator in _BINARY:
        return functools.reduce(_BINARY[operator], numbers)
    return _EITHER if operation.dtype == ir.DataType.BOOL else _ANY


def _hull(spans: Sequence[Span]) -> _Number:
    return _Number(min(low for low, _ in spans), max(high for _, high in spans))


def _truth(number: _Number) -> _Number:
    low, high = number.span
    return _Number(float(low > 0 or high < 0), float(low != 0 or high != 0))


def _negation(number: _Number) -> _Number:
    return _Number(1, 1) + -_truth(number)


def _is_negative(number: _Number) -> _Number:
    low, high = number.span
    return _Number(float(high < 0), float(low < 0))


def _cast(number: _Number, dtype: ir.DataType | None) -> _Number:
    if dtype == ir.DataType.BOOL:
        return _truth(number)
    if dtype in (ir.DataType.FLOAT, ir.DataType.DOUBLE):
        return number
    low, high = number.span
    if dtype in (ir.DataType.INT64, ir.DataType.INT32):
        is_whole = all(float(slope).is_integer() for slope in (number.u, number.v)) and number.low == number.high
        return number if is_whole and float(number.low).is_integer() else _Number(*map(float, np.trunc([low, high])))
    return number if {low, high} <= {0, 1} and low == high else _ANY  # a narrow type may wrap around, or round


def _product(left: _Number, right: _Number) -> _Number:
    for number, factor in ((left, right), (right, left)):
        if 0 < factor.span[0] == factor.span[1] < math.inf:
            return _Number(*(part * factor.low for part in (number.low, number.high, number.u, number.v)))
    corners = [a * b if a and b else 0.0 for a in left.span for b in right.span]  # an infinite end is never reached
    return _Number(min(corners), max(corners))


def _each_end(choose: Callable[[float, float], float]) -> Callable[[_Number, _Number], _Number]:
    return lambda left, right: _Number(*map(choose, left.span, right.span))


def _magnitude(number: _Number) -> _Number:
    low, high = number.span
    return number if low >= 0 else -number if high <= 0 else _Number(0, max(-low, high))


def _logarithm(number: _Number) -> _Number:
    low, high = number.span
    return _Number(*(math.log(end) if end else -math.inf for end in (low, high))) if low >= 0 else _ANY


def _as_score(number: _Number) -> _Number:
    low, high = number.span
    return _Number(
        min(-_LARGEST_SCORE, high) if low == -math.inf else low, max(_LARGEST_SCORE, low) if high == math.inf else high
    )


_UNARY: dict[str, Callable[[_Number], _Number]] = {
    "Identity": lambda number: number,
    "Neg": lambda number: -number,
    "Not": _negation,
    "Abs": _magnitude,
    "Log": _logarithm,
    SCORE: _as_score,
}
_BINARY: dict[str, Callable[[_Number, _Number], _Number]] = {
    "Add": lambda a, b: a + b,
    "Sum": lambda a, b: a + b,
    "Sub": lambda a, b: a + -b,
    "Mul": _product,
    "Min": _each_end(min),
    "Max": _each_end(max),
    "And": lambda a, b: _each_end(min)(_truth(a), _truth(b)),
    "Or": lambda a, b: _each_end(max)(_truth(a), _truth(b)),
    "Xor": lambda a, b: _truth(a + -b),
    "Equal": lambda a, b: _negation(a + -b),
    "Less": lambda a, b: _is_negative(a + -b),
    "Greater": lambda a, b: _is_negative(b + -a),
    "LessOrEqual": lambda a, b: _negation(_is_negative(b + -a)),
    "GreaterOrEqual": lambda a, b: _negation(_is_negative(a + -b)),
}
