"""The register tile, which is the inner loop of every matrix product."""

from __future__ import annotations

from collections.abc import Callable

from onnxpress.runtime.fused.kernels.code import F32, I8, I16, I32, Code, Value, Variable
from onnxpress.runtime.fused.kernels.vectors import signed_shift, smaller

_STEPS_IN_SHORTS = 256  # a sum of so many bytes fits in 16 bits

# Operands are read in groups of 32 bits: four bytes, two int16 or one float, adjacent along the reduction axis.
Group = Callable[[Value, int], Value]  # loads a group, given the step along that axis and the row or column vector


def tile(
    code: Code,
    element: str,
    shape: tuple[int, int],
    steps: Value | int,
    left: Group,
    right: Group,
    meanwhile: Callable[[Value], None] = lambda step: None,
) -> list[list[Value]]:
    """Return `left @ right` as rows of vectors, accumulated in int32 for int8 and int16, and in floats for floats."""
    if element == I8 and code.instructions.dot_pairs:
        return _tile_in_shorts(code, shape, steps, left, right, meanwhile)
    rows, vectors = shape
    sums = [[Variable(code.vector(0.0 if element == F32 else 0)) for _ in range(vectors)] for _ in range(rows)]
    for step in code.loop(0, steps):
        columns = [right(step, vector) for vector in range(vectors)]
        meanwhile(step)
        for row, own in enumerate(sums):
            group = left(step, row).spread(code.lanes)
            for total, column in zip(own, columns, strict=True):
                total.set(dot(element, total.get(), group, column))
    return [[total.get() for total in own] for own in sums]


def _tile_in_shorts(
    code: Code,
    shape: tuple[int, int],
    steps: Value | int,
    left: Group,
    right: Group,
    meanwhile: Callable[[Value], None],
) -> list[list[Value]]:
    """Compute an int8 tile exactly, with one multiply for each step where `dot_bytes` takes two.

    Each sum has two 16-bit accumulators. One adds the products and may wrap; the other adds their high bytes, and so
    tells how often the first wrapped. They take twice the registers, so each half of the rows has its own loop.
    """
    rows, vectors = shape
    sums = [[Variable(code.vector(0)) for _ in range(vectors)] for _ in range(rows)]
    zero = code.vector(0).bits(I16)
    for first in code.loop(0, steps, _STEPS_IN_SHORTS):
        for half in filter(None, (range(rows // 2), range(rows // 2, rows))):
            shorts = {row: [(Variable(zero), Variable(zero)) for _ in range(vectors)] for row in half}
            for step in code.loop(first, smaller(first + _STEPS_IN_SHORTS, steps)):
                columns = [right(step, vector).bits(I8) for vector in range(vectors)]
                if half.stop == rows:
                    meanwhile(step)
                for row in half:
                    group = left(step, row).spread(code.lanes).bits(I8)
                    for (wrapped, high), column in zip(shorts[row], columns, strict=True):
                        pairs = code.from_table(code.instructions.dot_pairs, I32, a=group, b=column).bits(I16)
                        wrapped.set(wrapped.get() + pairs)
                        high.set(high.get() + signed_shift(pairs, 8))
            for row in half:
                for total, (wrapped, high) in zip(sums[row], shorts[row], strict=True):
                    low = (wrapped.get() - (high.get() << 8)).bits(I32)  # the sums of the low bytes, unsigned
                    widened = total.get() + (low & 0xFFFF) + (low >> 16)
                    total.set(dot(I16, widened, high.get(), code.vector(0x0100_0100)))
    return [[total.get() for total in own] for own in sums]


def dot(element: str, sums: Value, left: Value, right: Value) -> Value:
    if element == F32:
        return left.bits(F32) * right.bits(F32) + sums
    instructions = sums.code.instructions
    lines = {I8: instructions.dot_bytes, I16: instructions.dot_shorts}[element]
    return sums.code.from_table(lines, I32, sums=sums, a=left.bits(element), b=right.bits(element))
