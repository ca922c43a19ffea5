"""Symbolic numbers, vectors and pointers. Python's operators on them append LLVM IR to a function."""

from __future__ import annotations

import contextlib
import itertools
import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from onnxpress.runtime.fused.kernels.instruction_sets import InstructionSet

BOOL, I8, I16, I32, I64, F32, POINTER = "i1", "i8", "i16", "i32", "i64", "float", "ptr"
BYTES = {I8: 1, I16: 2, I32: 4, I64: 8, F32: 4, POINTER: 8}


def _operator(integer: str, floating: str = "", swapped: bool = False) -> Callable[[Value, Value | float], Value]:
    def apply(value: Value, other: Value | float) -> Value:
        left, right = value.matched(other)[:: -1 if swapped else 1]
        name = floating if left.element == F32 else integer
        return left.code.value(f"{name} {left}, {right.name}", BOOL if "cmp" in name else left.element, left.lanes)

    return apply


@dataclass(frozen=True, eq=False)
class Value:
    """A symbolic scalar or vector. In an operation with a vector, a scalar is broadcast to all lanes."""

    code: Code
    name: str
    element: str
    lanes: int = 0
    factors: tuple[Value, Value] | None = None  # if it is a product of floats

    @property
    def type(self) -> str:
        return type_name(self.element, self.lanes)

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def __bool__(self) -> bool:
        raise TypeError("A symbolic value is not known while the kernel is written. Use Code.when or where.")

    def matched(self, other: Value | float) -> tuple[Value, Value]:
        other = other if isinstance(other, Value) else self.code.constant(other, self.element, self.lanes)
        assert other.element == self.element, f"{self} beside {other}"
        lanes = max(self.lanes, other.lanes)
        return self.spread(lanes), other.spread(lanes)

    def spread(self, lanes: int) -> Value:
        if lanes == self.lanes:
            return self
        vector = type_name(self.element, lanes)
        first = self.code.value(f"insertelement {vector} poison, {self}, i32 0", self.element, lanes)
        return first.shuffled([0] * lanes)

    def shuffled(self, order: list[int], other: Value | None = None) -> Value:
        """Select the lanes listed in `order`. The lanes of `other` are numbered after this vector's."""
        indices = f"<{len(order)} x i32> <{', '.join(f'i32 {index}' for index in order)}>"
        second = self if other is None else other
        return self.code.value(f"shufflevector {self}, {second}, {indices}", self.element, len(order))

    def to(self, element: str) -> Value:
        """Convert an integer to a float, or to an integer of another width."""
        how = "sitofp" if element == F32 else "trunc" if BYTES[element] < BYTES[self.element] else "sext"
        return self.code.value(f"{how} {self} to {type_name(element, self.lanes)}", element, self.lanes)

    def bits(self, element: str) -> Value:
        lanes = self.lanes * BYTES[self.element] // BYTES[element]
        return self.code.value(f"bitcast {self} to {type_name(element, lanes)}", element, lanes)

    def __mul__(self, other: Value | float) -> Value:
        left, right = self.matched(other)
        product = _operator("mul nsw", "fmul")(left, right)
        factors = (left, right) if self.element == F32 else None
        return Value(self.code, product.name, product.element, product.lanes, factors)

    def __add__(self, other: Value | float) -> Value:
        # Emit FMAs explicitly. Left to LLVM, rounding could differ between tiles, and so between batch sizes.
        left, right = self.matched(other)
        product, addend = (left, right) if left.factors else (right, left)
        if product.factors is None:
            return _operator("add", "fadd")(left, right)
        return self.code.intrinsic("fma", *product.factors, addend)

    __radd__, __rmul__ = __add__, __mul__
    __sub__, __rsub__ = _operator("sub", "fsub"), _operator("sub", "fsub", swapped=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", swapped=True)
    __floordiv__, __mod__ = _operator("udiv"), _operator("urem")  # neither side may be negative
    __lshift__, __rshift__, __and__, __or__ = _operator("shl"), _operator("lshr"), _operator("and"), _operator("or")
    __lt__, __le__ = _operator("icmp slt", "fcmp olt"), _operator("icmp sle", "fcmp ole")
    __gt__, __ge__ = _operator("icmp sgt", "fcmp ogt"), _operator("icmp sge", "fcmp oge")
    equals = _operator("icmp eq", "fcmp oeq")


@dataclass(frozen=True)
class Pointer:
    address: Value
    element: str

    def __add__(self, index: Value | int) -> Pointer:
        code = self.address.code
        moved = code.value(f"getelementptr {self.element}, {self.address}, {code.number(index)}", POINTER)
        return Pointer(moved, self.element)

    def of(self, element: str) -> Pointer:
        return Pointer(self.address, element)

    def __getitem__(self, index: Value | int) -> Value:
        return self._load(index, 0)

    def vector(self, index: Value | int = 0) -> Value:
        return self._load(index, self.address.code.lanes)

    def __setitem__(self, index: Value | int, value: Value) -> None:
        self.address.code.do(f"store {value}, {(self + index).address}, align 1")

    def store_where(self, wanted: Value, vector: Value) -> None:
        self.address.code.do(f"call void @llvm.masked.store({vector}, {self.address}, {wanted})")

    def prefetch(self) -> None:
        """Prefetch into the L2 cache. The address need not be valid."""
        self.address.code.do(f"call void @llvm.prefetch.p0({self.address}, i32 0, i32 2, i32 1)")

    def _load(self, index: Value | int, lanes: int) -> Value:
        load = f"load {type_name(self.element, lanes)}, {(self + index).address}, align 1"
        return self.address.code.value(load, self.element, lanes)


@dataclass(frozen=True)
class Matrix:
    """A strided matrix of floats. `matrix[row]` is a pointer to that row."""

    start: Pointer
    stride: Value  # in floats

    def __getitem__(self, row: Value | int) -> Pointer:
        return self.start + self.stride * row


class Variable:
    """A mutable value, for use across loops and branches. LLVM promotes its stack slot to a register."""

    def __init__(self, start: Value) -> None:
        self._slot, self._like = start.code.on_stack(start.type), start
        self.set(start)

    def set(self, value: Value | float) -> None:
        self._like.code.do(f"store {self._like.matched(value)[1]}, {self._slot}")

    def get(self) -> Value:
        return self._like.code.value(f"load {self._like.type}, {self._slot}", self._like.element, self._like.lanes)


class Code:
    """A builder for one LLVM IR function, whose only parameter is `words`, a pointer to its 64-bit arguments."""

    def __init__(self, instructions: InstructionSet) -> None:
        self.instructions, self.lanes = instructions, instructions.lanes
        self.words = Pointer(Value(self, "%words", POINTER), I64)
        self._stack: list[str] = []
        self._lines: list[str] = []
        self._numbers = itertools.count()

    def text(self, name: str) -> str:
        width = f'"min-legal-vector-width"="{32 * self.lanes}" "prefer-vector-width"="{32 * self.lanes}"'
        head = f'define void @{name}(ptr %words) nounwind "no-builtins" "no-stack-arg-probe" {width} {{'
        return "\n".join([head, *self._stack, *self._lines, "ret void }"])

    def do(self, instruction: str) -> None:
        self._lines.append(instruction)

    def value(self, instruction: str, element: str, lanes: int = 0) -> Value:
        name = f"%v{next(self._numbers)}"
        self.do(f"{name} = {instruction}")
        return Value(self, name, element, lanes)

    def from_table(self, lines: str, element: str, **operands: Value) -> Value:
        """Emit one of the IR templates of an `InstructionSet`, and return the resulting vector."""
        name = f"%v{next(self._numbers)}"
        self.do(lines.format(out=name, **operands))
        return Value(self, name, element, self.lanes)

    def intrinsic(self, name: str, *operands: Value) -> Value:
        """Call an LLVM intrinsic whose result has the type of its first operand."""
        first = operands[0]
        return self.value(
            f"call {first.type} @llvm.{name}({', '.join(map(str, operands))})", first.element, first.lanes
        )

    def on_stack(self, type: str) -> Value:
        name = f"%s{next(self._numbers)}"
        self._stack.append(f"{name} = alloca {type}")
        return Value(self, name, POINTER)

    def constant(self, number: float, element: str, lanes: int = 0) -> Value:
        text = _float_text(number) if element == F32 else str(int(number))
        return Value(self, f"splat ({element} {text})" if lanes else text, element, lanes)

    def vector(self, number: float) -> Value:
        return self.constant(number, F32 if isinstance(number, float) else I32, self.lanes)

    def number(self, number: Value | int) -> Value:
        return number if isinstance(number, Value) else self.constant(number, I64)

    def lane_numbers(self) -> Value:
        return Value(self, f"<{', '.join(f'i32 {lane}' for lane in range(self.lanes))}>", I32, self.lanes)

    def loop(self, start: Value | int, stop: Value | int, step: Value | int = 1) -> Iterator[Value]:
        """Emit a loop like `range`. Use it in a `for` statement, whose body Python runs only once, to emit its IR."""
        index = Variable(self.number(start))
        with self.as_long_as(lambda: index.get() < stop):
            yield (current := index.get())
            index.set(current + step)

    @contextlib.contextmanager
    def as_long_as(self, condition: Callable[[], Value]) -> Iterator[None]:
        head = f"b{next(self._numbers)}"
        self.do(f"br label %{head}\n{head}:")
        with self.when(condition(), then_go_to=head):
            yield

    @contextlib.contextmanager
    def when(self, condition: Value, then_go_to: str = "") -> Iterator[None]:
        body, end = (f"b{next(self._numbers)}" for _ in range(2))
        self.do(f"br {condition}, label %{body}, label %{end}\n{body}:")
        yield
        self.do(f"br label %{then_go_to or end}\n{end}:")


def type_name(element: str, lanes: int) -> str:
    return f"<{lanes} x {element}>" if lanes else element


def _float_text(number: float) -> str:
    """Format a float32 as LLVM requires: the hex bits of the double that equals it."""
    return f"0x{struct.pack('>d', *struct.unpack('f', struct.pack('f', number))).hex().upper()}"
