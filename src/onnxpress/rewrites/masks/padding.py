"""Find, in a mask's formula, the graph's own condition for a token to be padding."""

from __future__ import annotations

import bisect
import dataclasses
import itertools
import math
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxpress.graph.edit import Builder
from onnxpress.rewrites.masks.bounds import Assumed, Keys, bounds
from onnxpress.rewrites.masks.expressions import (
    HIDDEN,
    SCORE,
    Expression,
    MaskRole,
    Operation,
    Span,
    Token,
    moved,
    parts,
    token_roles,
)
from onnxpress.runtime.fused.sizes import MOST_REACH

BOOL = ir.DataType.BOOL
_WIDEST_WINDOW = 1 << 17
_VISIBLE = HIDDEN / 2
_FALSE, _TRUE = (0.0, 0.0), (1.0, 1.0)
_Case = tuple[tuple[Expression, Span], ...]  # bounds that describe one way for a token to be real, or padding


@dataclass(frozen=True)
class Padding:
    """A padding condition: a token is real where `is_real` holds. The cases together cover every token."""

    is_real: Expression
    real_cases: tuple[_Case, ...]
    padded_cases: tuple[_Case, ...]

    def at_real_keys(self) -> list[Assumed]:
        return [dict(case) for case in self.real_cases]

    def between_real_tokens(self) -> list[Assumed]:
        return [
            {**dict(key), **{moved(part, MaskRole.QUERY): span for part, span in query}}
            for key, query in itertools.product(self.real_cases, repeat=2)
        ]


def find_padding(bias: Expression, binary_inputs: Collection[str]) -> Padding | None:
    """Find the first condition on a key alone under which `bias` hides that key from every query."""
    for padding in _candidates(bias, binary_inputs):
        is_hidden = all(bounds(bias, Keys.ALL, dict(case))[1] < HIDDEN for case in padding.padded_cases)
        if is_hidden and any(is_visible(bias, keys, padding.between_real_tokens()) for keys in Keys):
            return dataclasses.replace(padding, is_real=_canonical(padding.is_real, binary_inputs))
    return None


def _canonical(is_real: Expression, binary_inputs: Collection[str]) -> Expression:
    """Normalize any form of "mask != 0", so that layers that write it differently are packed together."""
    for source in zero_at_padding(is_real, binary_inputs):
        token = Token(source, MaskRole.KEY)
        if is_always(0, is_real, Keys.ALL, [{token: _FALSE}]):
            return token if source.dtype == BOOL else Operation("Cast", (token,), BOOL)
    return is_real


def is_visible(bias: Expression, keys: Keys, cases: list[Assumed]) -> bool:
    return all(bounds(bias, keys, case)[0] > _VISIBLE for case in cases)


def is_always(number: float, expression: Expression, keys: Keys, cases: list[Assumed]) -> bool:
    return all(bounds(expression, keys, case) == (number, number) for case in cases)


def is_causal(bias: Expression, cases: list[Assumed]) -> bool:
    """Whether all that `bias` does is hide the keys after the query."""
    hides_later = all(bounds(bias, Keys.AFTER, case)[1] < HIDDEN for case in cases)
    return hides_later and all(is_always(0, bias, keys, cases) for keys in (Keys.BEFORE, Keys.DIAGONAL))


def reach_of(bias: Expression, cases: list[Assumed]) -> tuple[int, int] | None:
    """Return how many positions a query sees before and after itself, or None if `bias` is not a sliding window."""

    def reach(keys: Keys) -> int | None:
        def changes_a_key_within(distance: int) -> bool:
            return any(bounds(bias, keys, case, (1, distance)) != (0, 0) for case in cases)

        if is_always(0, bias, keys, cases):
            return MOST_REACH
        found = bisect.bisect_left(range(1, _WIDEST_WINDOW), True, key=changes_a_key_within)
        return found if all(bounds(bias, keys, case, (found + 1, math.inf))[1] < HIDDEN for case in cases) else None

    if not is_always(0, bias, Keys.DIAGONAL, cases):
        return None
    before, after = reach(Keys.BEFORE), reach(Keys.AFTER)
    return None if before is None or after is None else (before, after)


def zero_at_padding(is_real: Expression, binary_inputs: Collection[str]) -> list[ir.Value]:
    """Return the masks that `is_real` reads and that are 0 at every padded position."""
    tokens = dict.fromkeys(part for part in parts(is_real) if isinstance(part, Token) and part.role is MaskRole.KEY)
    return [
        token.source
        for token in tokens
        if is_always(1, is_real, Keys.ALL, [{token: span} for span in _other_than_zero(token, binary_inputs)])
    ]


def _candidates(bias: Expression, binary_inputs: Collection[str]) -> Iterator[Padding]:
    on_keys = dict.fromkeys(part for part in parts(bias) if token_roles(part) == {MaskRole.KEY})
    for part in on_keys:
        is_negation = isinstance(part, Operation) and part.operator in ("Not", "Identity")
        if _dtype(part) == BOOL and not is_negation and _can_build(part):
            # A cast to bool that gives False also tells that the number was 0.
            cast = part.arguments if isinstance(part, Operation) and part.operator == "Cast" else ()
            yield from _both_ways(part, [((part, _TRUE),)], [((part, _FALSE), *((item, _FALSE) for item in cast))])
    # Some masks are pure arithmetic, as (1 - mask) * -10000 is, and state no condition.
    for token in on_keys:
        if isinstance(token, Token) and _dtype(token) != BOOL:
            others = [((token, span),) for span in _other_than_zero(token, binary_inputs)]
            yield from _both_ways(Operation("Cast", (token,), BOOL), others, [((token, _FALSE),)])
            if len(others) > 1:
                is_positive = Operation("Greater", (token, 0.0), BOOL)
                yield from _both_ways(is_positive, others[:1], [((token, (-math.inf, 0)),)])


def _both_ways(condition: Expression, if_true: Sequence[_Case], if_false: Sequence[_Case]) -> Iterator[Padding]:
    yield Padding(condition, tuple(if_true), tuple(if_false))
    yield Padding(Operation("Not", (condition,), BOOL), tuple(if_false), tuple(if_true))


def _other_than_zero(token: Token, binary_inputs: Collection[str]) -> list[Span]:
    """Return the ranges of the token's possible nonzero values, the positive range first."""
    dtype = token.source.dtype
    is_integer = dtype is not None and dtype.is_integer()  # a float mask may hold fractions, even from a tokenizer
    if dtype == BOOL or (is_integer and token.source.is_graph_input() and token.source.name in binary_inputs):
        return [_TRUE]
    least = 1.0 if is_integer else float(np.finfo(np.float32).smallest_subnormal)
    return [(least, math.inf), (-math.inf, -least)]


def _dtype(expression: Expression) -> ir.DataType | None:
    if isinstance(expression, Token):
        return expression.source.dtype
    return expression.dtype if isinstance(expression, Operation) else None


def _can_build(expression: Expression) -> bool:
    """Whether `build_expression` can rebuild `expression`, which records no attributes and no types for numbers."""
    plain = {"Cast", "Not", "And", "Or", "Xor", "Add", "Sub", "Mul", "Abs", "Neg", "Identity", SCORE}
    comparisons = {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual"}
    return all(
        part.operator in plain | comparisons and part.dtype is not None and any(map(_dtype, part.arguments))
        for part in parts(expression)
        if isinstance(part, Operation)
    )


def build_expression(build: Builder, expression: Expression) -> ir.Value:
    """Build nodes that compute a formula that depends on the keys alone, as [batch, length]."""
    if isinstance(expression, Token):
        return expression.source
    assert isinstance(expression, Operation) and expression.dtype is not None
    if expression.operator == "Cast":
        return build.cast(build_expression(build, expression.arguments[0]), expression.dtype)
    if expression.operator in ("Identity", SCORE):
        return build_expression(build, expression.arguments[0])
    dtype = next(filter(None, map(_dtype, expression.arguments))).numpy()
    inputs = [
        np.array(item, dtype) if isinstance(item, float) else build_expression(build, item)
        for item in expression.arguments
    ]
    return build.op(expression.operator, *inputs)
