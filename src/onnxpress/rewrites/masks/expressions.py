"""Read one element of an attention bias as a formula of its row, its query and its key."""

from __future__ import annotations

import enum
import functools
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxpress.graph import dims
from onnxpress.graph.dims import Dim, Shape
from onnxpress.graph.edit import (
    ELEMENTWISE,
    RESHAPES,
    attribute,
    constant,
    integers,
    kind,
    made_by,
    operand,
    operands,
    optional,
    scalar,
    transpose_order,
)
from onnxpress.graph.shapes import Shapes
from onnxpress.runtime.tensors import Array

HIDDEN = -5000.0  # a bias below this gives a key zero weight, as long as the query sees some other key
SCORE = "Score"  # marks a term too small to be a mask, such as a learned relative position bias
_DEEPEST = 48
_LARGEST_TABLE = 1 << 24
_MOVING = (*RESHAPES, "Transpose", "Expand", "Tile", "Slice", "Gather", "GatherElements", "GatherND", "Pad")
_UNBOUNDED = ("Log", "Exp", "Reciprocal", "Loop", "If", "Scan")


class MaskRole(enum.Enum):
    ROW, QUERY, KEY = range(3)


Span = tuple[float, float]
_ANY: Span = (-math.inf, math.inf)


@dataclass(frozen=True)
class Unknown:
    """An unknown number, with separate bounds for a key before the query, at the query and after it."""

    before: Span = _ANY
    diagonal: Span = _ANY
    after: Span = _ANY


@dataclass(frozen=True)
class Token:
    """The element of `source`, a [batch, length] tensor, at the query's or the key's position."""

    source: ir.Value
    role: MaskRole


@dataclass(frozen=True)
class Operation:
    operator: str
    arguments: tuple[Expression, ...]
    dtype: ir.DataType | None


# A MaskRole stands for the index of the row, query or key, and a symbolic dimension for its length.
Expression = float | MaskRole | dims.Symbolic | Unknown | Token | Operation
Axes = tuple[tuple[MaskRole, int], ...]  # the axis of a value along which each role runs


def parts(expression: Expression) -> Iterator[Expression]:
    """Yield `expression`, then each of its subexpressions."""
    yield expression
    for argument in expression.arguments if isinstance(expression, Operation) else ():
        yield from parts(argument)


def token_roles(expression: Expression) -> set[MaskRole] | None:
    """Return the roles at which `expression` reads tokens, or None if it has leaves besides tokens and numbers."""
    leaves = [part for part in parts(expression) if not isinstance(part, Operation | float)]
    tokens = [leaf for leaf in leaves if isinstance(leaf, Token)]
    return {token.role for token in tokens} if len(tokens) == len(leaves) else None


def moved(expression: Expression, role: MaskRole) -> Expression:
    """Return `expression` with every token read at `role`."""
    if isinstance(expression, Operation):
        arguments = tuple(moved(argument, role) for argument in expression.arguments)
        return Operation(expression.operator, arguments, expression.dtype)
    return Token(expression.source, role) if isinstance(expression, Token) else expression


class Reader:
    """Turns a mask's subgraph into an `Expression`, by tracing the row, query and key axes back through its nodes."""

    def __init__(self, shapes: Shapes, binary_inputs: Collection[str], batch: Dim, queries: Dim, keys: Dim) -> None:
        self._shapes, self._binary_inputs = shapes, binary_inputs
        self._sizes = {MaskRole.ROW: batch, MaskRole.QUERY: queries, MaskRole.KEY: keys}
        self._read = functools.cache(self._read_anew)
        self._is_score = functools.cache(self._is_score_anew)

    def bias(self, value: ir.Value) -> Expression:
        """Return the formula of a bias that broadcasts to [batch, heads, queries, keys]."""
        return self._read(value, ((MaskRole.ROW, 0), (MaskRole.QUERY, 2), (MaskRole.KEY, 3)), _DEEPEST, True)

    def keys(self, value: ir.Value) -> Expression:
        """Return the formula of a [batch, keys] mask."""
        return self._read(value, ((MaskRole.ROW, 0), (MaskRole.KEY, 1)), _DEEPEST, False)

    def _read_anew(self, value: ir.Value, axes: Axes, depth: int, is_term: bool) -> Expression:
        shape, node = self._shapes.of(value), value.producer()
        if shape is None or any(axis >= len(shape) for _, axis in axes):
            return Unknown()
        axes = tuple((role, axis) for role, axis in axes if shape[axis] != 1)
        if (numbers := constant(value, _LARGEST_TABLE)) is not None:
            return _stored(numbers, dict(axes))
        if (content := self._shapes.content(value)) is not None and len(content) == 1:
            return float(content[0]) if isinstance(content[0], int) else content[0]
        found = self._through(node, axes, shape, depth - 1, is_term) if node is not None and depth else None
        found = self._token(value, shape, dict(axes)) if found is None else found
        if is_term and not isinstance(found, float) and value.dtype == ir.DataType.FLOAT and self._is_score(value):
            return Operation(SCORE, (found,), value.dtype)
        return found

    def _token(self, value: ir.Value, shape: Shape, axes: Mapping[MaskRole, int]) -> Token | Unknown:
        rows = {} if self._sizes[MaskRole.ROW] == 1 else {MaskRole.ROW: 0}
        for role in (MaskRole.QUERY, MaskRole.KEY):
            if axes == {**rows, role: 1} and shape == (self._sizes[MaskRole.ROW], self._sizes[role]):
                return Token(value, role)
        return Unknown()

    def _through(self, node: ir.Node, axes: Axes, shape: Shape, depth: int, is_term: bool) -> Expression | None:
        operator = kind(node)

        def read(index: int, own: Axes, is_term: bool = is_term) -> Expression:
            return self._read(operand(node, index), own, depth, is_term)

        def broadcast(index: int) -> Axes:
            missing = len(shape) - (self._shapes.rank(node.inputs[index]) or 0)
            return tuple((role, axis - missing) for role, axis in axes if axis >= missing)

        if operator in ELEMENTWISE and None not in node.inputs:
            adds = is_term and operator in ("Add", "Sub", "Where", "Identity")
            arguments = tuple(read(index, broadcast(index), adds) for index in range(len(node.inputs)))
            return Operation(operator, arguments, node.outputs[0].dtype)
        if operator == "ConstantOfShape":
            return float(filler.numpy().item()) if (filler := attribute(node, "value")) is not None else 0.0
        if operator == "Range":
            start, step = scalar(node.inputs[0]), scalar(node.inputs[2])
            return _counting(axes[0][0], start) if len(axes) == 1 and start is not None and step == 1 else None
        if (source := self._shapes.of(optional(node, 0))) is None:
            return None
        if operator == "Expand":
            return read(0, broadcast(0))
        if operator == "Tile" and all(source[axis] in (1, shape[axis]) for _, axis in axes):
            return read(0, axes)
        if operator == "Transpose":
            order = transpose_order(node, len(shape))
            return read(0, tuple((role, order[axis]) for role, axis in axes))
        if operator in RESHAPES:
            places = [(role, self._before_reshape(role, axis, shape, source)) for role, axis in axes]
            known = tuple((role, place) for role, place in places if place is not None)
            return read(0, known) if len(known) == len(axes) else None
        if operator == "Slice" and self._keeps_starts(node, [axis for _, axis in axes], len(shape)):
            return read(0, axes)
        if operator == "Trilu" and {(MaskRole.QUERY, len(shape) - 2), (MaskRole.KEY, len(shape) - 1)} <= set(axes):
            offset = 0.0 if optional(node, 1) is None else read(1, (), False)
            comparison = "GreaterOrEqual" if attribute(node, "upper", 1) else "LessOrEqual"
            distance = Operation("Sub", (MaskRole.KEY, MaskRole.QUERY), ir.DataType.INT64)
            inside = Operation(comparison, (distance, offset), ir.DataType.BOOL)
            return Operation("Where", (inside, read(0, axes), 0.0), node.outputs[0].dtype)
        if operator == "Gather":
            return self._gathered(node, axes, source, depth)
        if operator == "GatherND" and not attribute(node, "batch_dims", 0):
            indices = made_by(node.inputs[1], "Concat")
            if indices is not None and len(indices.inputs) == len(source) and attribute(indices, "axis") == -1:
                positions = [self._read(index, axes, depth, False) for index in operands(indices)]
                return self._at(operand(node, 0), positions, depth)
        return None

    def _before_reshape(self, role: MaskRole, axis: int, result: Shape, source: Shape) -> int | None:
        """Return the source axis that a reshape turns into `axis`. The batch axis may have heads folded into it."""
        for place, dim in enumerate(source):
            if dim != 1 and dims.product(source[:place]) == dims.product(result[:axis]):
                heads = (dims.quotient(length, self._sizes[role]) for length in (dim, result[axis]))
                is_folded = role is MaskRole.ROW and all(isinstance(count, int) for count in heads)
                return place if dim == result[axis] or is_folded else None
        return None

    def _keeps_starts(self, node: ir.Node, axes: Collection[int], rank: int) -> bool:
        starts, sliced = self._shapes.content(optional(node, 1)), integers(node, 3, "axes")
        if starts is None or sliced is None:
            return False
        steps = [1] * len(starts) if optional(node, 4) is None else integers(node, 4, "steps")
        ranges = zip(sliced, starts, steps or [0] * len(starts), strict=True)
        return all((start, step) == (0, 1) for axis, start, step in ranges if axis % rank in axes)

    def _gathered(self, node: ir.Node, axes: Axes, source: Shape, depth: int) -> Expression | None:
        first, count = attribute(node, "axis", 0) % len(source), self._shapes.rank(node.inputs[1]) or 0
        of_indices = tuple((role, axis - first) for role, axis in axes if first <= axis < first + count)
        others = [(role, axis) for role, axis in axes if not first <= axis < first + count]
        of_data = tuple((role, axis if axis < first else axis - count + 1) for role, axis in others)
        index = self._read(operand(node, 1), of_indices, depth, False)
        if isinstance(index, MaskRole | float):
            return self._read(operand(node, 0), of_data + ((index, first),) * isinstance(index, MaskRole), depth, False)
        # PyTorch's older exporter spells mask[rows, keys] as mask.flatten()[rows * length + keys].
        flattened = made_by(node.inputs[0], *RESHAPES)
        if flattened is None or of_data or first != 0 or not isinstance(index, Operation) or index.operator != "Add":
            return None
        mask, batch, length = operand(flattened, 0), self._sizes[MaskRole.ROW], self._sizes[MaskRole.KEY]
        stride = float(length) if isinstance(length, int) else length
        terms = {Operation("Mul", (MaskRole.ROW, stride), ir.DataType.INT64), MaskRole.KEY}
        if set(index.arguments) != terms or self._shapes.of(mask) != (batch, length):
            return None
        return self._at(mask, [MaskRole.ROW, MaskRole.KEY], depth)

    def _at(self, value: ir.Value, positions: list[Expression], depth: int) -> Expression | None:
        """Return the formula of `value[positions]`. A constant position is treated as any position on its axis."""
        if not all(isinstance(position, MaskRole | float) for position in positions):
            return None
        axes = tuple((role, axis) for axis, role in enumerate(positions) if isinstance(role, MaskRole))
        return self._read(value, axes, depth, False) if len(dict(axes)) == len(axes) else None

    def _is_score_anew(self, value: ir.Value) -> bool:
        """Whether `value` comes only from matmuls, positions and small constants, and so cannot be a mask."""
        node = value.producer()
        if node is None:
            numbers = constant(value, _LARGEST_TABLE)
            return value.name in self._binary_inputs if numbers is None else _is_modest(numbers)
        if kind(node) in ("MatMul", "Gemm", "Einsum", "Shape", "Range"):
            return True
        if kind(node) == "ConstantOfShape":
            return (filler := attribute(node, "value")) is None or _is_modest(filler.numpy())
        sources = operands(node)[:1] if kind(node) in _MOVING else operands(node)[kind(node) == "Where" :]
        return kind(node) not in _UNBOUNDED and all(map(self._is_score, sources))


def _is_modest(numbers: Array) -> bool:
    return bool(np.abs(numbers.astype(np.float64)).max(initial=0) < -HIDDEN)


def _counting(role: MaskRole, start: float) -> Expression:
    return Operation("Add", (role, start), ir.DataType.INT64) if start else role


def _stored(numbers: Array, axes: Mapping[MaskRole, int]) -> Expression:
    """Return the formula of a constant: one number, a range of positions, or a table such as a causal mask."""
    if not numbers.size or numbers.dtype.kind not in "biuf":
        return Unknown()
    whole = float(numbers.min()), float(numbers.max())
    if whole[0] == whole[1]:
        return whole[0]
    if len(axes) == 1 and numbers.size == numbers.shape[max(axes.values())]:
        is_counting = np.array_equal(numbers.ravel(), whole[0] + np.arange(numbers.size))
        return _counting(next(iter(axes)), whole[0]) if is_counting else Unknown(whole, whole, whole)
    if MaskRole.QUERY not in axes or MaskRole.KEY not in axes:
        return Unknown(whole, whole, whole)
    table = np.moveaxis(numbers, (axes[MaskRole.QUERY], axes[MaskRole.KEY]), (-2, -1))
    before, not_after = (np.tri(table.shape[-2], table.shape[-1], offset, dtype=bool) for offset in (-1, 0))
    regions = (table[..., region] for region in (before, not_after & ~before, ~not_after))
    return Unknown(*((float(region.min()), float(region.max())) for region in regions))
