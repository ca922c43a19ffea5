"""Translate the nodes of a float graph into the operations of one program of the fused engine.

A program sees each tensor as a matrix: a row for each token, or a fixed number of rows for each sequence, with the
sequences one after another. A node that only changes a tensor's shape is then no operation at all.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxpress.compression.fusing.linears import Layers
from onnxpress.compression.fusing.tensors import inline
from onnxpress.graph import dims, edit
from onnxpress.graph.dims import Dim, Shape
from onnxpress.graph.edit import attribute, constant, kind, made_by, operand, operands, optional
from onnxpress.rewrites.attention_node import Attention, attention_at
from onnxpress.runtime.fused import program as p
from onnxpress.runtime.fused.kernels.formulas import OPERATORS
from onnxpress.runtime.fused.sizes import Size, require, size_of
from onnxpress.runtime.tensors import Array

ShapeOf = Callable[[ir.Value], Shape | None]
_ELEMENTWISE = {edit.GELU if name == "Gelu" else name: name for name in OPERATORS}  # the kernels' name for each
_USUAL_EPSILON = 1e-5


@dataclass(frozen=True)
class Sequences:
    """The batch of token sequences that every attention in one program must share."""

    batch: Dim
    tokens: Dim  # in the whole batch
    real: ir.Value | None
    kept: ir.Value | None  # None if the tokens are not packed
    slots: ir.Value | None
    sharing: tuple[ir.Value, ir.Value] | None

    @classmethod
    def of(cls, attention: Attention, shape_of: ShapeOf) -> Sequences:
        keys, packing, sharing = shape_of(attention.key), attention.packing, attention.sharing
        rows = shape_of(packing.kept) if packing else keys
        if keys is None or rows is None:
            raise ValueError("its shape is not known")
        kept, slots = (packing.kept, packing.slots) if packing else (None, None)
        shared = (sharing.distinct, sharing.stand_ins) if sharing else None
        return cls(rows[0], dims.product(keys[:-1]), attention.real, kept, slots, shared)


@dataclass(frozen=True)
class Matrix:
    number: int  # the index of the operation that produces it
    is_batch_second: bool = False  # the ONNX tensor is laid out as [length, batch, width]


def matrix_inputs(node: ir.Node) -> list[ir.Value]:
    """Return the inputs of `node` that a program would hold as matrices, or [] if its operator is unsupported."""
    if kind(node) not in _RULES:
        return []
    count = 3 if kind(node) == edit.ATTENTION else 2 if kind(node) in _ELEMENTWISE else 1
    return [value for value in operands(node)[:count] if edit.stored_tensor(value) is None]


class Translation:
    """Builds one program node by node. `add` raises ValueError for a node that the fused engine cannot run."""

    def __init__(self, sequences: Sequences, shape_of: ShapeOf, layers: Layers) -> None:
        self.sequences, self._shape_of, self._layers = sequences, shape_of, layers
        self.operations: list[p.Operation] = []
        self.matrices: dict[ir.Value, Matrix] = {}  # the outputs of the translated nodes
        self.reads: dict[ir.Node, list[ir.Value]] = {}  # the inputs whose data each translated node uses
        self._sizes: list[Size] = []
        self._inputs: dict[ir.Value, Matrix] = {}
        self._read: list[ir.Value] = []

    def add(self, node: ir.Node, unreadable: set[ir.Value]) -> None:
        count, inputs, self._read = len(self.operations), dict(self._inputs), []
        try:
            require(all(value.dtype == ir.DataType.FLOAT for value in matrix_inputs(node)), "it is not in fp32")
            results = _RULES[kind(node)](self, node)
            require(unreadable.isdisjoint(self._read), "it reads what is made of the program's own values elsewhere")
            require(not any(map(edit.is_used, node.outputs[len(results) :])), "its further outputs are read")
            for value, matrix in zip(node.outputs, results, strict=False):
                require(dims.product(self._shape(value)) == self._count(matrix), "it is broadcast")
                self.port_shape(value)
        except ValueError:
            del self.operations[count:], self._sizes[count:]
            self._inputs = inputs
            raise
        self.matrices.update(zip(node.outputs, results, strict=False))
        self.reads[node] = self._read

    def port_shape(self, value: ir.Value) -> tuple[int | str, ...]:
        batch = self.sequences.batch
        shape = tuple(
            dim if isinstance(dim, int) else p.BATCH if dim == batch else p.REST for dim in self._shape(value)
        )
        require(shape.count(p.REST) <= 1, "its shape cannot be told from its size")
        return shape

    def _shape(self, value: ir.Value) -> Shape:
        if not (shape := self._shape_of(value)):
            raise ValueError("its shape is not known")
        return shape

    def _count(self, matrix: Matrix) -> Dim:
        rows_each, width = self._sizes[matrix.number]
        return dims.product([width, *((self.sequences.batch, rows_each) if rows_each else [self.sequences.tokens])])

    def _width(self, value: ir.Value) -> int:
        if not isinstance(width := self._shape(value)[-1], int):
            raise ValueError("its width is not fixed")
        return width

    def _add(self, operation: p.Operation, like: Matrix | None = None) -> Matrix:
        self._sizes.append(size_of(operation, self._sizes))
        self.operations.append(operation)
        return Matrix(len(self.operations) - 1, like is not None and like.is_batch_second)

    def _name(self, value: ir.Value) -> str:
        self._read.append(value)
        return value.name or ""

    def _rows_each(self, leading: Sequence[Dim]) -> int:
        if (rows := dims.product(leading)) == self.sequences.tokens:
            return p.TOKENS
        if not isinstance(each := dims.quotient(rows, self.sequences.batch), int):
            raise ValueError("its rows are not a batch's")
        return each

    def _matrix(self, value: ir.Value, is_shared: bool = False) -> Matrix:
        name = self._name(value)
        if value not in self.matrices and value not in self._inputs:
            batch, leading = self.sequences.batch, [dim for dim in self._shape(value)[:-1] if dim != 1]
            is_second = len(leading) == 2 and leading[1] == batch != leading[0]
            rows_each = self._rows_each([batch, *leading] if is_shared else leading)
            made = self._add(p.Input(name, self._width(value), rows_each, is_second, is_shared))
            self._inputs[value] = Matrix(made.number, is_second)
        matrix = self.matrices.get(value) or self._inputs[value]
        require(is_shared or dims.product(self._shape(value)) == self._count(matrix), "it is broadcast")
        return matrix

    def _whole_rows(self, value: ir.Value, in_order: bool = False) -> Matrix:
        """Return the matrix of `value`, which must not be split into heads. `in_order` also requires batch first."""
        matrix = self._matrix(value)
        require(self._width(value) == self._sizes[matrix.number].width, "its rows are cut up")
        require(not (in_order and matrix.is_batch_second), "its batch comes second")
        return matrix

    def _with(self, operator: str, x: Matrix, vector: Array | None) -> Matrix:
        return x if vector is None else self._add(p.Elementwise(operator, (x.number, self._constant(vector))), x)

    def _constant(self, values: Array) -> int:
        require(values.size == (values.shape or (1,))[-1], "a constant is no vector")
        return self._add(p.Constant(inline(values.astype(np.float32).reshape(-1)))).number

    def _elementwise(self, node: ir.Node) -> list[Matrix]:
        matrices = {value: self._matrix(value) for value in matrix_inputs(node)}
        require(len({matrix.is_batch_second for matrix in matrices.values()}) == 1, "its rows are in two orders")
        require(all(self._width(value) == self._width(node.outputs[0]) for value in matrices), "it is broadcast")
        inputs = [matrices[v].number if v in matrices else self._constant(_numbers(v)) for v in operands(node)]
        return [self._add(p.Elementwise(_ELEMENTWISE[kind(node)], tuple(inputs)), next(iter(matrices.values())))]

    def _matmul(self, node: ir.Node) -> list[Matrix]:
        if (layer := self._layers.at(node)) is None:
            raise ValueError("it multiplies by no stored matrix that the kernels take")
        x = self._with("Mul", self._matrix(operand(node, 0)), layer.input_factors)
        return [self._with("Add", self._add(dataclasses.replace(layer.linear, x=x.number), x), layer.bias_shift)]

    def _norm(self, node: ir.Node) -> list[Matrix]:
        source, gain, bias = operand(node, 0), optional(node, 1), optional(node, 2)
        require(attribute(node, "axis", -1) in (-1, len(self._shape(source)) - 1), "it is over several axes")
        x, epsilon = self._matrix(source), float(attribute(node, "epsilon", _USUAL_EPSILON))
        normal = self._add(p.Norm(x.number, self._width(source), epsilon, kind(node) != edit.RMS_NORM), x)
        scaled = self._with("Mul", normal, _numbers(gain) if gain else None)
        return [self._with("Add", scaled, _numbers(bias) if bias else None)]

    def _split(self, node: ir.Node) -> list[Matrix]:
        source, axis = operand(node, 0), attribute(node, "axis", 0)
        require(axis in (-1, len(self._shape(source)) - 1), "it is not along the last axis")
        x, widths = self._whole_rows(source), [self._width(value) for value in node.outputs]
        return [self._add(p.Slice(x.number, sum(widths[:index]), width), x) for index, width in enumerate(widths)]

    def _slice(self, node: ir.Node) -> list[Matrix]:
        source, (axis, columns) = operand(node, 0), edit.plain_slice(node) or (None, slice(0))
        require(axis in (-1, len(self._shape(source)) - 1), "it is not along the last axis")
        x, (start, stop, _) = self._whole_rows(source), columns.indices(self._width(source))
        return [self._add(p.Slice(x.number, start, stop - start), x)]

    def _reshape(self, node: ir.Node) -> list[Matrix]:
        x = self._matrix(operand(node, 0))
        require(self._sizes[x.number].width % self._width(node.outputs[0]) == 0, "it joins rows")
        return [x]

    def _transpose(self, node: ir.Node) -> list[Matrix]:
        source = operand(node, 0)
        x, shape = self._whole_rows(source), self._shape(source)
        *order, last = edit.transpose_order(node, len(shape))
        require(last == len(shape) - 1, "it moves the last axis")
        if (order := [axis for axis in order if shape[axis] != 1]) == sorted(order):
            return [x]
        is_swap = len(order) == 2 and shape[order[not x.is_batch_second]] == self.sequences.batch
        require(is_swap and shape[order[0]] != shape[order[1]], "it does not swap the batch and the positions")
        return [Matrix(x.number, not x.is_batch_second)]

    def _gather(self, node: ir.Node) -> list[Matrix]:
        source, indices = operand(node, 0), operand(node, 1)
        x, shape, positions = self._whole_rows(source, in_order=True), self._shape(source), constant(indices)
        require(len(shape) == 3 and attribute(node, "axis", 0) in (1, -2), "it does not pick tokens")
        if shape[1] == 1 and positions is not None and positions.size == 1:
            return [x]
        if self.sequences.kept is None and positions is not None:
            require(shape[0] == self.sequences.batch, "it does not pick tokens")
            return [self._add(p.Pick(x.number, positions.size, tuple(positions.reshape(-1).tolist()), ""))]
        require(shape[0] == 1 and self._picks_in_own_row(indices), "it may pick another sequence's tokens")
        return [self._add(p.Pick(x.number, self._rows_each(self._shape(indices)), (), self._name(indices)))]

    def _picks_in_own_row(self, indices: ir.Value) -> bool:
        picker = made_by(indices, "Gather", "GatherND")
        if picker is None or attribute(picker, "axis" if kind(picker) == "Gather" else "batch_dims") != 1:
            return False
        slots, sharing = operand(picker, 0), self.sequences.sharing
        if sharing and (through := made_by(slots, "Gather")) and through.inputs[0] is sharing[1]:
            slots = operand(through, 1)
        return slots is self.sequences.slots

    def _rotary(self, node: ir.Node) -> list[Matrix]:
        source, *angles = operands(node)
        x, rows = self._whole_rows(source, in_order=True), self._shape(source)[0]
        cos, sin = (self._matrix(value, is_shared=self._shape(value)[0] != rows) for value in angles)
        require(2 * self._width(angles[0]) == attribute(node, "size"), "it turns only a part of a head")
        return [self._add(p.Rotary(x.number, cos.number, sin.number))]

    def _attention(self, node: ir.Node) -> list[Matrix]:
        attention = attention_at(node)
        require(Sequences.of(attention, self._shape_of) == self.sequences, "it is over other tokens")
        query, key, value = (self._whole_rows(part, in_order=True).number for part in operands(node)[:3])
        is_square = self._sizes[query].rows_each == p.TOKENS
        reach = attention.reach if attention.reach and is_square else ()
        bias = self._name(attention.bias) if attention.bias and not reach else ""
        heads = (attention.heads, attention.key_heads)
        return [self._add(p.Attention(query, key, value, *heads, float(attention.scale), bias, reach))]


def _numbers(value: ir.Value) -> Array:
    if (numbers := constant(value)) is None:
        raise ValueError("it reads no constant")
    return numbers


_RULES: dict[str, Callable[[Translation, ir.Node], list[Matrix]]] = {
    **dict.fromkeys(_ELEMENTWISE, Translation._elementwise),
    **dict.fromkeys((*edit.RESHAPES, "Identity"), Translation._reshape),
    **dict.fromkeys(("LayerNormalization", edit.RMS_NORM), Translation._norm),
    "MatMul": Translation._matmul,
    "Split": Translation._split,
    "Slice": Translation._slice,
    "Transpose": Translation._transpose,
    "Gather": Translation._gather,
    edit.ROTARY: Translation._rotary,
    edit.ATTENTION: Translation._attention,
}
