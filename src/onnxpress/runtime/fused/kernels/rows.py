"""Kernels that make each row of their result from one row of their input."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from operator import add

from onnxpress.runtime.fused.kernels.code import F32, I8, I16, I32, Code, Matrix, Pointer, Value, Variable
from onnxpress.runtime.fused.kernels.formulas import Formula, Operands, at_column
from onnxpress.runtime.fused.kernels.share import Share
from onnxpress.runtime.fused.kernels.vectors import Combine, across, combined, larger, nearest, root, smaller, where

# A quantized row is two floats, and then a byte for each value. A byte q stands for `low + q * step`.
STEP_AT, LOW_AT, CODES_AT = 0, 1, 16  # in floats
FINE_LENGTH = 32_000.0
_UNROLLED = 4  # vectors; a buffer's rows are padded to a multiple of this many
_LEAST_RANGE = 1e-30


@dataclass(frozen=True)
class Statistic:
    combine: Combine
    start: float
    of: Callable[[Value], Value] = lambda x: x


def _statistics(code: Code, x: Pointer, width: Value, *wanted: Statistic) -> list[Value]:
    """Compute each of the `wanted` reductions over a row, in one pass."""
    parts = [[Variable(code.vector(item.start)) for _ in range(_UNROLLED)] for item in wanted]
    whole = width // (_UNROLLED * code.lanes) * (_UNROLLED * code.lanes)
    for column in code.loop(0, whole, _UNROLLED * code.lanes):
        for item, own in zip(wanted, parts, strict=True):
            for number, part in enumerate(own):
                part.set(item.combine(part.get(), item.of(x.vector(column + number * code.lanes))))
    for column in code.loop(whole, width, code.lanes):
        for item, (part, *_) in zip(wanted, parts, strict=True):
            counted = where(code.lane_numbers() < (width - column).to(I32), item.of(x.vector(column)), item.start)
            part.set(item.combine(part.get(), counted))
    return [
        across(combined([part.get() for part in own], item.combine), item.combine)
        for item, own in zip(wanted, parts, strict=True)
    ]


def _columns(code: Code, width: Value) -> Iterator[Value]:
    """Loop over the first column of each vector in a row. The last vectors may lie beyond `width`."""
    for column in code.loop(0, width, _UNROLLED * code.lanes):
        yield from (column + number * code.lanes for number in range(_UNROLLED))


def _in_two_passes(
    share: Share, count: int, measure: Callable[[Value], Sequence[Value]], write: Callable[..., None]
) -> None:
    """Emit `write(row, *measure(row))` for each row, measuring one row ahead to hide the latency of division."""
    code, found = share.code, [Variable(share.code.constant(0, F32)) for _ in range(count)]
    first, stop = share.bounds(share.rows)
    for row in code.loop(first, stop + 1):
        earlier = [number.get() for number in found]
        with code.when(row < stop):
            for variable, number in zip(found, measure(row), strict=True):
                variable.set(number)
        with code.when(row > first):
            write(row - 1, *earlier)


def quantize(share: Share, out: Matrix, x: Matrix, width: Value) -> None:
    """Quantize to 8 bits with a range per row, so that no row affects another. Zero stays exact."""
    code = share.code

    def measure(row: Value) -> list[Value]:
        low, high = _statistics(code, x[row], width, Statistic(smaller, 0.0), Statistic(larger, _LEAST_RANGE))
        # Rounding the zero point may move the range by half a step, for which 254 steps leave room.
        factor, step = 254.0 / (high - low), (high - low) * (1 / 254)
        zero = code.intrinsic("ceil", (0.0 - low) * factor) + code.instructions.lowest_byte
        out[row][STEP_AT], out[row][LOW_AT] = step, 0.0 - zero * step
        return [factor, zero]

    def write(row: Value, factor: Value, zero: Value) -> None:
        codes = (out[row] + CODES_AT).of(I8)
        for column in _columns(code, width):
            codes[column] = nearest(x[row].vector(column) * factor + zero).to(I8)

    _in_two_passes(share, 2, measure, write)


def quantize_finely(share: Share, out: Matrix, x: Matrix, width: Value) -> None:
    """Quantize to int16, scaling each row to the L2 norm `FINE_LENGTH`. That bounds dot products of any length."""
    code = share.code

    def measure(row: Value) -> list[Value]:
        length = root(_statistics(code, x[row], width, Statistic(add, 0.0, lambda v: v * v))[0] + _LEAST_RANGE)
        out[row][STEP_AT] = length * (1 / FINE_LENGTH)
        return [FINE_LENGTH / length]

    def write(row: Value, factor: Value) -> None:
        for column in _columns(code, width):
            (out[row] + CODES_AT).of(I16)[column] = nearest(x[row].vector(column) * factor).to(I16)

    _in_two_passes(share, 1, measure, write)


def normalize(
    share: Share,
    formula: Formula,
    out: Matrix,
    operands: Operands,
    is_centred: bool,
    x: Matrix,
    width: Value,
    size: Value,
    epsilon: Value,
) -> None:
    """Apply layer norm (RMS norm unless `is_centred`) to each group of `size` columns. `formula` has gain and bias."""
    code = share.code
    # From left to right, since the last vectors of one group spill into the next.
    for start in code.loop(0, width, size):

        def measure(row: Value) -> list[Value]:
            own, mean = x[row] + start, code.constant(0, F32)
            if is_centred:
                mean = _statistics(code, own, size, Statistic(add, 0.0))[0] / size.to(F32)
            (squares,) = _statistics(code, own, size, Statistic(add, 0.0, lambda v: (v - mean) * (v - mean)))
            return [mean, 1.0 / root(squares / size.to(F32) + epsilon)]

        def write(row: Value, mean: Value, factor: Value) -> None:
            for column in _columns(code, size):
                normal = (x[row].vector(start + column) - mean) * factor
                out[row][start + column] = at_column(formula, operands, start + column)(row, normal)

        _in_two_passes(share, 2, measure, write)


def elementwise(share: Share, formula: Formula, out: Matrix, operands: Operands, x: Matrix, width: Value) -> None:
    for row in share.of(share.rows):
        for column in _columns(share.code, width):
            out[row][column] = at_column(formula, operands, column)(row, x[row].vector(column))


def rotate(share: Share, out: Matrix, x: Matrix, cos: Matrix, sin: Matrix, width: Value, half: Value) -> None:
    """Apply rotary position embeddings (RoPE), pairing each column in a head's first half with one in its second."""
    code = share.code
    for row in share.of(share.rows):
        for head in code.loop(0, width, half * 2):
            for own, partner, sign in ((head, head + half, -1.0), (head + half, head, 1.0)):
                for column in code.loop(0, half, code.lanes):
                    turned = x[row].vector(partner + column) * (sin[row].vector(column) * sign)
                    out[row][own + column] = x[row].vector(own + column) * cos[row].vector(column) + turned


def pick(share: Share, out: Matrix, x: Matrix, width: Value, chosen: Pointer) -> None:
    for row in share.of(share.rows):
        for column in _columns(share.code, width):
            out[row][column] = x[chosen[row]].vector(column)
