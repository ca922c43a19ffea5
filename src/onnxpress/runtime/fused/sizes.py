"""Infer and validate the shape of each value in a program. A bundle is untrusted, and the kernels check nothing."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from onnxpress.runtime.fused import program as p
from onnxpress.runtime.fused.kernels.formulas import BINARY, OPERATORS
from onnxpress.runtime.fused.kernels.instruction_sets import MOST_PANEL

MOST_WIDTH, MOST_HEAD_SIZE, MOST_ROWS_EACH, MOST_REACH = 1 << 18, 512, 1 << 14, 1 << 29
_MOST_OPERATIONS = 20_000
_MOST_DEPTH = 1 << 16  # the reduction length of an integer matmul, whose sums must fit in an int32
CONSTANT = -1  # the `rows_each` of a constant


class Size(NamedTuple):
    rows_each: int
    width: int


def sizes_of(program: p.Program) -> list[Size]:
    """Return each operation's output size. Raises ValueError for a program that the kernels could not safely run."""
    require(len(program.operations) <= _MOST_OPERATIONS, "it has too many operations")
    sizes: list[Size] = []
    for operation in program.operations:
        sizes.append(size_of(operation, sizes))
    for output in program.outputs:
        _rows(sizes, output.x)
        lengths = output.shape
        is_shape = all(own in (p.BATCH, p.REST) or (isinstance(own, int) and 0 < own < 1 << 31) for own in lengths)
        require(is_shape and lengths.count(p.REST) <= 1, "an output has no shape")
    return sizes


def size_of(operation: p.Operation, earlier: Sequence[Size]) -> Size:
    size = _unchecked_size(operation, earlier)
    least = CONSTANT if isinstance(operation, p.Constant) else 0
    require(0 < size.width <= MOST_WIDTH and least <= size.rows_each <= MOST_ROWS_EACH, "a size is out of range")
    return size


def inputs_of(operation: p.Operation) -> tuple[int, ...]:
    match operation:
        case p.Input() | p.Constant():
            return ()
        case p.Elementwise():
            return operation.inputs
        case p.Rotary():
            return operation.x, operation.cos, operation.sin
        case p.Attention():
            return operation.query, operation.key, operation.value
    return (operation.x,)


def depth_and_width(linear: p.Linear, x: Size) -> tuple[int, int]:
    """Return the input and output sizes of a layer's weights, without the padding of their last block."""
    shape = linear.weights.shape
    if len(shape) == 3:
        return x.width, shape[0]
    return (shape[1], shape[0]) if linear.is_transposed else (shape[0], shape[1])


def require(condition: bool, otherwise: str) -> None:
    if not condition:
        raise ValueError(otherwise)


def _rows(earlier: Sequence[Size], number: int) -> Size:
    require(0 <= number < len(earlier) and earlier[number].rows_each != CONSTANT, "an operation reads no matrix")
    return earlier[number]


def _unchecked_size(operation: p.Operation, earlier: Sequence[Size]) -> Size:
    if isinstance(operation, p.Input):
        return Size(operation.rows_each, operation.width)
    if isinstance(operation, p.Constant):
        require(len(operation.values.shape) == 1, "a constant is no vector")
        return Size(CONSTANT, operation.values.shape[0])
    if isinstance(operation, p.Elementwise):
        return _elementwise(operation, earlier)
    x, *others = (_rows(earlier, number) for number in inputs_of(operation))
    match operation:
        case p.Slice():
            require(0 <= operation.start <= x.width - operation.width, "a slice is out of range")
            return Size(x.rows_each, operation.width)
        case p.Linear():
            return Size(x.rows_each, _linear_width(operation, x))
        case p.Norm():
            require(_divides(operation.size, x.width) and 0 <= operation.epsilon <= 1, "a norm does not fit its input")
        case p.Rotary():
            cos, sin = others
            fits = cos == sin and cos.rows_each == x.rows_each and _divides(2 * cos.width, x.width)
            require(fits, "the angles do not fit their input")
        case p.Pick():
            is_whole = len(operation.positions) == (0 if operation.name else operation.rows_each)
            in_range = all(abs(position) < MOST_REACH for position in operation.positions)
            require(x.rows_each == p.TOKENS < operation.rows_each and is_whole and in_range, "a pick is not whole")
            return Size(operation.rows_each, x.width)
        case p.Attention():
            return Size(x.rows_each, _attention_width(operation, x, *others))
    return x


def _divides(part: int, whole: int) -> bool:
    return part > 0 and whole % part == 0


def _elementwise(operation: p.Elementwise, earlier: Sequence[Size]) -> Size:
    is_known = operation.operator in OPERATORS and len(operation.inputs) == 1 + (operation.operator in BINARY)
    require(is_known and all(0 <= number < len(earlier) for number in operation.inputs), "an operator is unknown")
    sizes = [earlier[number] for number in operation.inputs]
    matrices = {size for size in sizes if size.rows_each != CONSTANT}
    require(len(matrices) == 1, "an operator's inputs differ in size")
    result = matrices.pop()
    require(all(_divides(size.width, result.width) for size in sizes), "a constant does not fit its matrix")
    return result


def _linear_width(linear: p.Linear, x: Size) -> int:
    weights, scales = linear.weights, 1 if linear.scales is None else math.prod(linear.scales.shape)
    require(len(weights.shape) in (2, 3) and min(weights.shape) > 0, "a layer's weights are no matrix")
    depth, width = depth_and_width(linear, x)
    if len(weights.shape) == 3:
        _, blocks, size = weights.shape
        fits = weights.dtype == "uint8" and scales == width * blocks and (blocks - 1) * size < depth <= blocks * size
    else:
        fits = scales in (1, width)
    if linear.is_integer:
        fits &= weights.dtype == "int8" and linear.scales is not None and x.width == depth <= _MOST_DEPTH
    goes_by_blocks = depth == width and _divides(MOST_PANEL, depth) and _divides(depth, x.width)
    require(fits and (depth == x.width or goes_by_blocks), "a layer's weights do not fit its input")
    return width * (x.width // depth)


def _attention_width(attention: p.Attention, query: Size, key: Size, value: Size) -> int:
    heads, key_heads, reach = attention.heads, attention.key_heads, attention.reach
    require(_divides(heads, query.width) and _divides(key_heads, heads), "the heads do not fit the queries")
    size, value_size = query.width // heads, value.width // key_heads
    fits = (key, value) == (Size(p.TOKENS, key_heads * size), Size(p.TOKENS, key_heads * value_size))
    require(fits and max(size, value_size) <= MOST_HEAD_SIZE, "the heads do not fit the keys and values")
    is_reach = (
        len(reach) == 2
        and not attention.bias
        and query.rows_each == p.TOKENS
        and all(0 <= own <= MOST_REACH for own in reach)
    )
    require(0 < attention.scale < 1e6 and (is_reach or not reach), "an attention's scale or reach is out of range")
    return heads * value_size
