"""Kernels for linear layers. Weights are packed in panels as wide as a tile, in the order that a tile reads them."""

from __future__ import annotations

from collections.abc import Callable

from onnxpress.runtime.fused.kernels.code import F32, I8, I16, I32, Matrix, Pointer, Value
from onnxpress.runtime.fused.kernels.formulas import Formula, Operands, at_column
from onnxpress.runtime.fused.kernels.rows import CODES_AT, LOW_AT, STEP_AT
from onnxpress.runtime.fused.kernels.share import Share
from onnxpress.runtime.fused.kernels.tile import tile
from onnxpress.runtime.fused.kernels.vectors import larger, smaller, where

_LINE = 16  # 32-bit words in a cache line
_FEWER_ROWS = 2  # the shortest tile has so many rows fewer than the tallest. Rows that do not fill it are padded.

Finish = Callable[[Value], Callable[[Value, Value], Value]]  # column -> (row, accumulators) -> dequantized floats


def integer_linear(
    share: Share,
    formula: Formula,
    out: Matrix,
    operands: Operands,
    x: Matrix,
    panels: Pointer,
    width: Value,
    steps: Value,
    scales: Pointer,
    totals: Pointer,
) -> None:
    """Compute an int8 linear layer. `x` comes from `quantize`, and `totals` are the quantized weights' column sums."""

    def finish(column: Value) -> Callable[[Value, Value], Value]:
        scale, total = scales.vector(column), totals.vector(column)
        return lambda row, sums: (x[row][LOW_AT] * total + sums.to(F32) * x[row][STEP_AT]) * scale

    codes = Matrix(x.start + CODES_AT, x.stride)
    _linear(share, I8, formula, out, operands, lambda _: codes, panels, width, steps, finish, (scales, totals))


def fine_linear(
    share: Share,
    formula: Formula,
    out: Matrix,
    operands: Operands,
    x: Matrix,
    panels: Pointer,
    width: Value,
    steps: Value,
    scales: Pointer,
) -> None:
    """Compute a linear layer in int16, where int8 is too coarse. `x` comes from `quantize_finely`."""

    def finish(column: Value) -> Callable[[Value, Value], Value]:
        scale = scales.vector(column)
        return lambda row, sums: sums.to(F32) * x[row][STEP_AT] * scale

    codes = Matrix(x.start + CODES_AT, x.stride)
    _linear(share, I16, formula, out, operands, lambda _: codes, panels, width, steps, finish, (scales,))


def float_linear(
    share: Share,
    formula: Formula,
    out: Matrix,
    operands: Operands,
    x: Matrix,
    panels: Pointer,
    width: Value,
    steps: Value,
    block: Value,
) -> None:
    """Compute a float linear layer. It is block-diagonal, like a Hadamard rotation, if `block` is narrower than `x`."""

    def source(column: Value) -> Matrix:
        return Matrix(x.start + column // block * block, x.stride)

    _linear(share, F32, formula, out, operands, source, panels, width, steps, lambda _: lambda row, sums: sums, ())


def _linear(
    share: Share,
    element: str,
    formula: Formula,
    out: Matrix,
    operands: Operands,
    source: Callable[[Value], Matrix],
    panels: Pointer,
    width: Value,
    steps: Value,
    finish: Finish,
    vectors: tuple[Pointer, ...],
) -> None:
    code, instructions = share.code, share.code.instructions
    panel_width, most_rows = instructions.panel, instructions.tile_rows
    # The rows are spread evenly over the tiles, since a tile of one or two would leave the multipliers idle.
    tiles = (share.rows + most_rows - 1) // most_rows
    short = larger(share.rows // larger(tiles, 1), most_rows - _FEWER_ROWS)
    taller = larger(share.rows - short * tiles, 0)  # the number of tiles with one extra row
    # Each tile fetches its share of the next panel from memory, so that no tile waits for it.
    fetches = max(panel_width // _LINE // 2, 1)
    pace = smaller((panel_width // fetches + tiles - 1) // larger(tiles, 1), _LINE)

    for number in share.of((width + panel_width - 1) // panel_width):
        panel, first = panels.of(I32) + number * steps * panel_width, number * panel_width
        x = source(first)
        for constants in (*vectors, *(operand for operand in operands if isinstance(operand, Pointer))):
            for line in range(0, panel_width, _LINE):
                (constants + (first + line)).prefetch()
        for count in code.loop(0, tiles):
            top, height = count * short + smaller(count, taller), where(count < taller, short + 1, short)
            ahead = panel + steps * (panel_width + count * pace * fetches)

            def fetch(step: Value) -> None:
                for index in range(fetches):
                    (ahead + (step * fetches + index) * pace).prefetch()

            for rows in range(most_rows - _FEWER_ROWS, most_rows + 1):
                with code.when(height.equals(rows)):
                    starts = [x[top + row].of(I32) for row in range(rows)]
                    sums = tile(
                        code,
                        element,
                        (rows, instructions.tile_vectors),
                        steps,
                        lambda step, row: starts[row][step],
                        lambda step, vector: panel.vector(step * panel_width + vector * code.lanes),
                        fetch,
                    )
                    for vector_number in range(instructions.tile_vectors):
                        column = first + vector_number * code.lanes
                        as_floats, apply = finish(column), at_column(formula, operands, column)
                        for row in range(rows):
                            out[top + row][column] = apply(top + row, as_floats(top + row, sums[row][vector_number]))
