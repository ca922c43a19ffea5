"""Describe a kernel call's arguments, and turn them into symbolic values to compile the kernel."""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxpress.runtime.fused.kernels import code as c
from onnxpress.runtime.fused.kernels.attention import Heads
from onnxpress.runtime.fused.kernels.compiler import compiled
from onnxpress.runtime.fused.kernels.driver import Job
from onnxpress.runtime.fused.kernels.formulas import Formula
from onnxpress.runtime.fused.kernels.instruction_sets import InstructionSet
from onnxpress.runtime.fused.kernels.share import Share
from onnxpress.runtime.fused.program import Pick

_ELEMENTS = {"int8": c.I8, "int16": c.I16, "int32": c.I32, "int64": c.I64, "float32": c.F32}
_COMPILED_IN = (bool, Formula, Heads)  # any other argument is passed when the kernel runs, so layers share kernels


@dataclass(frozen=True, eq=False)
class Buffer:
    """Storage for one intermediate matrix. The schedule assigns its location."""

    rows_each: int
    columns: int  # in floats, including the padding that a kernel writes beyond the value's width


@dataclass(frozen=True)
class Rows:
    buffer: Buffer
    width: int
    start: int = 0
    is_whole: bool = False  # the kernel gets all rows, and not only those of the band that it works on


@dataclass(frozen=True)
class Bias:
    name: str
    rows_each: int  # the number of queries in each sequence, or TOKENS


@dataclass(frozen=True)
class Given:
    """A kernel argument that is known only at run time: an array, or a number if `dtype` is empty."""

    what: Job | Pick | Bias  # a bias takes two words of the job: its address, and its number of heads
    dtype: str
    bytes_each: int = 0  # how far the pointer advances for each row before the band


@dataclass(frozen=True, eq=False)
class KernelCall:
    kernel: Callable[..., None]
    out: Rows
    arguments: tuple[Any, ...]  # all but the first, which is a `Share`; `out` is among them

    @property
    def passed(self) -> list[Rows | Given | np.ndarray[Any, Any] | int | float]:
        return [item for item in _flattened(self.arguments) if not isinstance(item, _COMPILED_IN)]

    def function(self, instructions: InstructionSet) -> int:
        def write(code: c.Code) -> None:
            words = (code.words + index for index in range(1 << 10))
            share = Share(code, next(words)[0], next(words)[0], next(words)[0])
            self.kernel(share, *_symbolic(self.arguments, words))

        return compiled(f"{self.kernel.__name__} {_kinds(self.arguments)}", instructions, write)


def as_word(number: float) -> int:
    return int(struct.unpack("<I", struct.pack("<f", number))[0]) if isinstance(number, float) else int(number)


def _flattened(arguments: tuple[Any, ...]) -> Iterator[Any]:
    for item in arguments:
        yield from _flattened(item) if isinstance(item, tuple) else [item]


def _kinds(item: Any) -> object:
    if isinstance(item, tuple):
        return tuple(map(_kinds, item))
    return item if isinstance(item, _COMPILED_IN) else str(getattr(item, "dtype", type(item).__name__))


def _symbolic(item: Any, words: Iterator[c.Pointer]) -> Any:
    if isinstance(item, tuple):
        return tuple(_symbolic(part, words) for part in item)
    if isinstance(item, _COMPILED_IN):
        return item
    word = next(words)
    if isinstance(item, Rows):
        return c.Matrix(c.Pointer(word.of(c.POINTER)[0], c.F32), next(words)[0])
    if element := _ELEMENTS.get(str(getattr(item, "dtype", ""))):
        return c.Pointer(word.of(c.POINTER)[0], element)
    return word.of(c.F32 if isinstance(item, float) else c.I64)[0]
