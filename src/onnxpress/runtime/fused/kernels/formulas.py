"""Elementwise operators. A kernel applies a formula of them as an epilogue, while its results are in registers."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from onnxpress.runtime.fused.kernels.code import Matrix, Pointer, Value
from onnxpress.runtime.fused.kernels.vectors import exp2, larger, polynomial, smaller

LOG2_E = math.log2(math.e)
# (erf(x / sqrt 2) / 2) / x as a polynomial in x squared, up to where it reaches a half. GELU is then within 6e-4.
_GELU_REACH = 3.65
_GELU_FIT = (0.396911955, -0.0630306715, 0.00799867551, -0.000639911648, 2.84154982e-05, -5.28718902e-07)


def _gelu(x: Value) -> Value:
    """Approximate GELU. This serves for the tanh form too, which is within 5e-4 of the exact one."""
    near = smaller(larger(x, -_GELU_REACH), _GELU_REACH)
    return x * (polynomial(near * near, _GELU_FIT) * near + 0.5)


def _sigmoid(x: Value) -> Value:
    return 1.0 / (exp2(smaller(x * -LOG2_E, 100.0)) + 1.0)


UNARY: Mapping[str, Callable[[Value], Value]] = {
    "Gelu": _gelu,
    "Relu": lambda x: larger(x, 0.0),
    "Sigmoid": _sigmoid,
    "Tanh": lambda x: _sigmoid(x + x) * 2.0 + -1.0,
}
BINARY: Mapping[str, Callable[[Value, Value], Value]] = {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Div": operator.truediv,
}
OPERATORS: Mapping[str, Callable[..., Value]] = {**UNARY, **BINARY}


@dataclass(frozen=True)
class Formula:
    """An elementwise expression over numbered terms: 0 is the kernel's result, then the operands, then the steps."""

    steps: tuple[tuple[str, tuple[int, ...]], ...] = ()  # an operator and its terms; the last one gives the answer

    def __call__(self, result: Value, operands: Sequence[Value]) -> Value:
        terms = [result, *operands]
        for name, arguments in self.steps:
            terms.append(OPERATORS[name](*(terms[number] for number in arguments)))
        return terms[-1] if self.steps else result


Operands = Sequence[Matrix | Pointer]  # a pointer is to a vector of constants, which all rows share


def at_column(formula: Formula, operands: Operands, column: Value) -> Callable[[Value, Value], Value]:
    """Return a function of (row, result) that applies the formula to the vector of columns at `column`."""

    @functools.cache
    def constants(number: int, pointer: Pointer) -> Value:
        return pointer.vector(column)

    def apply(row: Value, result: Value) -> Value:
        own = [
            constants(number, operand) if isinstance(operand, Pointer) else operand[row].vector(column)
            for number, operand in enumerate(operands)
        ]
        return formula(result, own)

    return apply
