"""The register tile, which is the inner loop of every matrix product."""

from __future__ import annotations

from collections.abc import Callable

from onnxpress.runtime.fused.kernels.code import F32, I8, I16, I32, Code, Value, Variable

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


def dot(element: str, sums: Value, left: Value, right: Value) -> Value:
    if element == F32:
        return left.bits(F32) * right.bits(F32) + sums
    instructions = sums.code.instructions
    lines = {I8: instructions.dot_bytes, I16: instructions.dot_shorts}[element]
    return sums.code.from_table(lines, I32, sums=sums, a=left.bits(element), b=right.bits(element))
