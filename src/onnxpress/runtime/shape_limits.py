"""Refuse inputs whose shapes are outside the conditions under which a graph was checked."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxpress.errors import OnnxpressError
from onnxpress.runtime.tensors import Engine, Tensors, WrappedEngine

# A whole number, [SIZE, input, axis], or a list of an operator and its operands.
Expression = Any
SIZE = "size"
OPERATORS: Mapping[str, Callable[..., int]] = {
    "Add": lambda *terms: sum(terms),
    "Mul": lambda *factors: math.prod(factors),
    "FloorDiv": operator.floordiv,
    "Mod": operator.mod,
    "Max": max,
    "Min": min,
    "Equality": operator.eq,
    "Unequality": operator.ne,
    "StrictLessThan": operator.lt,
    "LessThan": operator.le,
    "StrictGreaterThan": operator.gt,
    "GreaterThan": operator.ge,
    "And": lambda *conditions: all(conditions),
    "Or": lambda *conditions: any(conditions),
    "Not": operator.not_,
}


@dataclass(frozen=True)
class ShapeLimit:
    text: str  # as in "sequence_length <= 8192"
    condition: Expression

    def holds(self, feed: Tensors) -> bool:
        try:
            return bool(_value(self.condition, feed))
        except (LookupError, TypeError, ValueError, ArithmeticError, RecursionError):
            return False  # the input lacks that axis, or the condition is damaged


def limited(engine: Engine, limits: Sequence[ShapeLimit]) -> Engine:
    """Return an engine that refuses any input that breaks one of the limits."""

    def run(feed: Tensors) -> Tensors:
        is_whole = engine.inputs.keys() <= feed.keys()  # if not, the engine names the input that is missing
        if is_whole and (broken := next((limit for limit in limits if not limit.holds(feed)), None)):
            shapes = ", ".join(f"{name} {list(np.shape(feed[name]))}" for name in engine.inputs)
            raise OnnxpressError(
                f"This model was checked only where {broken.text}, since its Python code branches there, and was "
                f"given {shapes}. Give a smaller input, or remove the branch and build it again."
            )
        return engine(feed)

    return WrappedEngine(engine.inputs, run)


def _value(expression: Expression, feed: Tensors) -> int:
    if isinstance(expression, int):
        return expression
    name, *operands = expression
    if name == SIZE:
        return int(np.shape(feed[operands[0]])[operands[1]])
    return OPERATORS[name](*map(functools.partial(_value, feed=feed), operands))


def is_known(expression: Expression) -> bool:
    """Whether every operator in the expression can be evaluated."""
    if isinstance(expression, int) or expression[0] == SIZE:
        return True
    return expression[0] in OPERATORS and all(map(is_known, expression[1:]))
