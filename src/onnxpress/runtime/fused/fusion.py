"""Lower a program's operations to kernel calls, fusing elementwise operators into the call that makes their input."""

from __future__ import annotations

import collections
import dataclasses
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxpress.runtime.fused import memory
from onnxpress.runtime.fused import program as p
from onnxpress.runtime.fused.calls import Bias, Buffer, Given, KernelCall, Rows
from onnxpress.runtime.fused.kernels import rows as row_kernels
from onnxpress.runtime.fused.kernels.attention import Heads, attend
from onnxpress.runtime.fused.kernels.driver import Job
from onnxpress.runtime.fused.kernels.formulas import Formula
from onnxpress.runtime.fused.kernels.instruction_sets import MOST_PANEL
from onnxpress.runtime.fused.kernels.linear import fine_linear, float_linear, integer_linear
from onnxpress.runtime.fused.sizes import MOST_WIDTH, Size, inputs_of, sizes_of
from onnxpress.runtime.fused.weights import Weights
from onnxpress.runtime.tensors import Array

_MOST_OPERATORS = 8  # per formula; a linear kernel repeats the formula's code for each register of its tile
_RESULT = "the kernel's result"
Term = Any  # `_RESULT`, `Rows`, a vector of constants, or a tuple of an operator's name and its terms


@dataclass(frozen=True)
class Fused:
    calls: list[KernelCall]
    inputs: list[tuple[p.Input, Rows]]
    outputs: list[tuple[p.Output, Rows]]
    weight_bytes: int


@dataclass(frozen=True)
class _Open:
    """A value whose kernel call is not emitted yet, so that its only consumer can still be fused into the call."""

    term: Term
    kernel: Callable[..., None] | None = None  # None if the term reads only matrices and constants
    arguments: tuple[Any, ...] = ()  # the kernel's arguments after the formula, the output and the operands
    operators: int = 0
    spills: bool = False  # the kernel writes up to a panel beyond the value's padded width


def fuse(program: p.Program, weights: Weights, panel: int) -> Fused:
    fusion = _Fusion(program, weights, panel)
    for number, operation in enumerate(program.operations):
        fusion.add(number, operation)
    outputs = [(output, fusion.rows(output.x)) for output in program.outputs]
    return Fused(fusion.calls, fusion.inputs, outputs, fusion.weight_bytes)


class _Fusion:
    def __init__(self, program: p.Program, weights: Weights, panel: int) -> None:
        self._sizes, self._weights = sizes_of(program), weights
        self._readers = collections.Counter(number for item in program.operations for number in inputs_of(item))
        self._readers.update(output.x for output in program.outputs)
        linears = {number: item for number, item in enumerate(program.operations) if isinstance(item, p.Linear)}
        packed = weights.pack([(linear, self._sizes[linear.x]) for linear in linears.values()], panel)
        self._packed, self.weight_bytes = dict(zip(linears, packed, strict=True)), sum(w.panels.nbytes for w in packed)
        self._values: dict[int, Rows | _Open | Array] = {}
        self._quantized: dict[tuple[Rows, object], Rows] = {}
        self.calls: list[KernelCall] = []
        self.inputs: list[tuple[p.Input, Rows]] = []

    def add(self, number: int, operation: p.Operation) -> None:
        self._values[number] = value = self._value(number, operation, self._sizes[number])
        if isinstance(value, _Open) and self._readers[number] > 1:
            self.rows(number)

    def rows(self, number: int) -> Rows:
        """Return the buffer rows that hold a value, first emitting its kernel call if that is still pending."""
        value, size = self._values[number], self._sizes[number]
        if isinstance(value, _Open):
            formula, operands, result = _formula(value.term, value.kernel is not None)
            out, arguments = _new_rows(size, value.spills), value.arguments if value.kernel else (result, size.width)
            kernel = value.kernel or row_kernels.elementwise
            self._values[number] = value = self._call(kernel, out, formula, out, operands, *arguments)
        assert isinstance(value, Rows)
        return value

    def _call(self, kernel: Callable[..., None], out: Rows, *arguments: Any) -> Rows:
        self.calls.append(KernelCall(kernel, out, arguments))
        return out

    def _value(self, number: int, operation: p.Operation, size: Size) -> Rows | _Open | Array:
        match operation:
            case p.Input():
                self.inputs.append((operation, rows := _new_rows(size)))
                return rows
            case p.Constant():
                return self._weights.read(operation.values)
            case p.Elementwise():
                return self._elementwise(operation, size)
            case p.Attention():
                return self._attention(operation, size)
        x = self.rows(operation.x)
        match operation:
            case p.Slice():
                return Rows(x.buffer, operation.width, x.start + operation.start)
            case p.Linear():
                return self._linear(number, x, size)
            case p.Norm():
                arguments = (operation.is_centred, x, x.width, operation.size, operation.epsilon)
                return _Open(_RESULT, row_kernels.normalize, arguments, spills=operation.size < x.width)
            case p.Rotary():
                out, cos, sin = _new_rows(size, spills=True), self.rows(operation.cos), self.rows(operation.sin)
                return self._call(row_kernels.rotate, out, out, x, cos, sin, x.width, cos.width)
            case p.Pick():
                out, chosen = _new_rows(size), Given(dataclasses.replace(operation, x=0), "int64", 8)
                return self._call(row_kernels.pick, out, out, dataclasses.replace(x, is_whole=True), x.width, chosen)

    def _elementwise(self, operation: p.Elementwise, size: Size) -> _Open:
        terms, joined = list[Term](), _Open(None, operators=1)
        for number in operation.inputs:
            value = self._values[number]
            if isinstance(value, np.ndarray):
                terms.append(memory.for_kernel(np.resize(value, size.width), np.float32))
            elif (
                isinstance(value, _Open)
                and not (value.kernel and joined.kernel)
                and (operators := joined.operators + value.operators) <= _MOST_OPERATORS
            ):
                terms.append(value.term)
                joined = dataclasses.replace(value if value.kernel else joined, operators=operators)
            else:
                terms.append(self.rows(number))
        return dataclasses.replace(joined, term=(operation.operator, *terms))

    def _linear(self, number: int, x: Rows, size: Size) -> _Open:
        packed = self._packed[number]
        layer = (packed.panels, size.width, steps := packed.panels.shape[1])
        if packed.scales is None:
            return _Open(_RESULT, float_linear, (x, *layer, steps if steps < x.width else MOST_WIDTH))
        kernel = row_kernels.quantize_finely if packed.totals is None else row_kernels.quantize
        if (x, kernel) not in self._quantized:
            columns = row_kernels.CODES_AT + memory.in_panels(x.width) * packed.panels.itemsize // 4
            out = Rows(Buffer(size.rows_each, columns), x.width)
            self._quantized[x, kernel] = self._call(kernel, out, out, x, x.width)
        if packed.totals is None:
            return _Open(_RESULT, fine_linear, (self._quantized[x, kernel], *layer, packed.scales))
        return _Open(_RESULT, integer_linear, (self._quantized[x, kernel], *layer, packed.scales, packed.totals))

    def _attention(self, attention: p.Attention, size: Size) -> Rows:
        query, key, value = projections = tuple(map(self.rows, inputs_of(attention)))
        sizes = (key.width // attention.key_heads, value.width // attention.key_heads)
        heads, each = Heads(*sizes, bool(attention.bias), bool(attention.reach)), query.buffer.rows_each
        tokens = (Given(Job.SPANS, "int64"), Given(Job.KEY_ROWS, "int64"), Given(Job.POSITIONS, "int32"), each)
        bias = Bias(attention.bias, each) if attention.bias else Job.ZERO
        mask = (Given(bias, "float32"), Given(bias, "") if attention.bias else 1, *(attention.reach or (0, 0)))
        counts, out = (attention.heads, attention.heads // attention.key_heads), _new_rows(size)
        return self._call(
            attend, out, heads, out, projections, tokens, mask, *counts, attention.scale, Given(Job.BAND, "float32")
        )


def _new_rows(size: Size, spills: bool = False) -> Rows:
    return Rows(Buffer(size.rows_each, memory.in_panels(size.width) + MOST_PANEL * spills), size.width)


def _formula(term: Term, has_result: bool) -> tuple[Formula, tuple[Rows | Array, ...], Term]:
    """Flatten a term into (formula, operands, term 0). Term 0 is the kernel's result, or else the first matrix."""

    def leaves(term: Term) -> list[Term]:
        return [leaf for part in term[1:] for leaf in leaves(part)] if isinstance(term, tuple) else [term]

    distinct = list({id(leaf): leaf for leaf in leaves(term)}.values())
    result = _RESULT if has_result else next(leaf for leaf in distinct if isinstance(leaf, Rows))
    operands = tuple(leaf for leaf in distinct if leaf is not result)
    numbers, steps = {id(leaf): number for number, leaf in enumerate((result, *operands))}, []

    def number_of(term: Term) -> int:
        if not isinstance(term, tuple):
            return numbers[id(term)]
        steps.append((term[0], tuple(map(number_of, term[1:]))))
        return len(operands) + len(steps)

    number_of(term)
    return Formula(tuple(steps)), operands, result
