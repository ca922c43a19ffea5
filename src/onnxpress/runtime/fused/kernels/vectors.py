"""Operations on symbolic vectors that Python has no operator for."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from onnxpress.runtime.fused.kernels.code import F32, I32, Value

Combine = Callable[[Value, Value], Value]


def where(condition: Value, chosen: Value, other: Value | float) -> Value:
    chosen, other = chosen.spread(max(condition.lanes, chosen.lanes)).matched(other)
    return chosen.code.value(f"select {condition}, {chosen}, {other}", chosen.element, chosen.lanes)


def larger(value: Value, other: Value | float) -> Value:
    return where(value > other, value, other)


def smaller(value: Value, other: Value | float) -> Value:
    return where(value < other, value, other)


def magnitude(value: Value) -> Value:
    return value.code.intrinsic("fabs", value)


def root(value: Value) -> Value:
    return value.code.intrinsic("sqrt", value)


def signed_shift(value: Value, bits: int) -> Value:
    """Shift integers to the right and keep their sign, which `>>` does not."""
    return value.code.value(f"ashr {value}, {value.matched(bits)[1].name}", value.element, value.lanes)


def nearest(vector: Value) -> Value:
    return vector.code.from_table(vector.code.instructions.nearest, I32, a=vector)


def combined(values: Sequence[Value], combine: Combine) -> Value:
    """Reduce the values as a balanced tree, so that the steps do not wait for each other."""
    half = len(values) // 2
    return combine(combined(values[:half], combine), combined(values[half:], combine)) if half else values[0]


def across(vector: Value, combine: Combine) -> Value:
    """Reduce a vector's lanes to one scalar, always in the same order."""
    while half := vector.lanes // 2:
        vector = combine(vector.shuffled([*range(half)]), vector.shuffled([*range(half, 2 * half)]))
    return vector.code.value(f"extractelement {vector}, i32 0", vector.element)


def transposed(rows: Sequence[Value]) -> list[Value]:
    """Transpose a square matrix of vectors. Each round interleaves the first half of the rows with the second."""
    rows, size = list(rows), len(rows)
    halves = [[lane // 2 + start + lane % 2 * size for lane in range(size)] for start in (0, size // 2)]
    for _ in range(size.bit_length() - 1):
        rows = [rows[row].shuffled(order, rows[row + size // 2]) for row in range(size // 2) for order in halves]
    return rows


def paired(low: Value, high: Value) -> Value:
    """Round two float vectors to int16, and pack them into the low and high half of each lane."""
    return (nearest(low) & 0xFFFF) | (nearest(high) << 16)


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """Evaluate a polynomial by Horner's rule. The constant term comes first in `coefficients`."""
    result = x * coefficients[-1] + coefficients[-2]
    for coefficient in coefficients[-3::-1]:
        result = result * x + coefficient
    return result


# Minimax polynomials for 2 ** x on [-0.5, 0.5], with relative errors of 8e-5 and 4e-6. The second is exact at 0.
ROUGH_POWER = (0.9999281, 0.6932610, 0.2426111, 0.0551717)
FINE_POWER = (1.0, 0.6931218, 0.2402474, 0.0559179, 0.0095701)
_ROUNDER = 1.5 * 2**23  # added to a float, it leaves the nearest whole number in the lowest bits


def exp2(x: Value, fit: Sequence[float] = FINE_POWER) -> Value:
    """Approximate 2 ** x for x up to 126. Clamping x at -100 avoids denormals, which are slow."""
    x = larger(x, -100.0)
    whole = x + _ROUNDER
    return (polynomial(x - (whole - _ROUNDER), fit).bits(I32) + (whole.bits(I32) << 23)).bits(F32)
