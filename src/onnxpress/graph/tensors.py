"""Lazy tensors, whose values are read or computed on demand, one tile or one band of rows at a time.

Every tensor is read as a matrix: its first axis by all the others. Views compose without reading anything, so a
weight can be transposed, joined, scaled and quantized on its way to disk in constant memory.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxpress.runtime.tensors import Array

ALL = slice(None)

# A band of this many values stays in the processor's cache through several NumPy passes.
BAND_VALUES = 1 << 18
# Reading a file's matrix by columns costs one system call per row, so those bands are larger.
CROSS_BAND_VALUES = 1 << 21


class Chunked(ir.LazyTensor):
    """A tensor that can be read in part. `read` is safe across threads, and its result must not be written to."""

    in_file = False  # the values come from a file, directly or through views
    reads_across_file = False  # a row of this tensor is a column of the matrix in that file

    def __init__(self, dtype: ir.DataType, shape: Sequence[int]) -> None:
        self.dims = tuple(shape)
        self.height = self.dims[0] if self.dims else 1
        self.width = math.prod(self.dims[1:])
        super().__init__(self._whole, dtype, ir.Shape(self.dims))

    def read(self, rows: slice = ALL, columns: slice = ALL) -> Array:
        return self._tile(slice(*rows.indices(self.height)[:2]), slice(*columns.indices(self.width)[:2]))

    def _tile(self, rows: slice, columns: slice) -> Array:
        """Return the values in `rows` and `columns`, which `read` has already clamped to the tensor's bounds."""
        raise NotImplementedError

    def _whole(self) -> ir.TensorProtocol:
        return ir.Tensor(self.read().reshape(self.dims), self.dtype)

    @property
    def band_height(self) -> int:
        """The number of rows to read at a time. It is even, so that no band splits a pair that an int8 kernel sums."""
        values = CROSS_BAND_VALUES if self.reads_across_file else BAND_VALUES
        return max(2, values // max(self.width, 1) // 2 * 2)

    def bands(self) -> Iterator[slice]:
        return spans(0, self.height, self.band_height)


def spans(start: int, stop: int, step: int) -> Iterator[slice]:
    return (slice(begin, min(begin + step, stop)) for begin in range(start, stop, step))


def chunked(tensor: ir.TensorProtocol) -> Chunked:
    return tensor if isinstance(tensor, Chunked) else InMemory(tensor.numpy())


class InMemory(Chunked):
    def __init__(self, array: Array) -> None:
        super().__init__(ir.DataType.from_numpy(array.dtype), array.shape)
        self._matrix = array.reshape(self.height, self.width)

    def _tile(self, rows: slice, columns: slice) -> Array:
        return self._matrix[rows, columns]


class View(Chunked):
    """A lazy tensor that is computed from another one, `base`."""

    def __init__(self, base: Chunked, dtype: ir.DataType, shape: Sequence[int]) -> None:
        super().__init__(dtype, shape)
        self.base = base
        self.in_file = base.in_file
        self.reads_across_file = base.reads_across_file


class Transposed(View):
    def __init__(self, base: Chunked) -> None:
        super().__init__(base, base.dtype, (base.width, base.height))
        self.reads_across_file = base.in_file and not base.reads_across_file

    def _tile(self, rows: slice, columns: slice) -> Array:
        return self.base.read(columns, rows).T


def transposed(tensor: Chunked) -> Chunked:
    return tensor.base if isinstance(tensor, Transposed) else Transposed(tensor)


class Converted(View):
    def __init__(self, base: Chunked, dtype: ir.DataType) -> None:
        super().__init__(base, dtype, base.dims)

    def _tile(self, rows: slice, columns: slice) -> Array:
        return self.base.read(rows, columns).astype(self.dtype.numpy())


class Scaled(View):
    """A view of `base` with each row (axis 0) or column (axis 1) multiplied by a factor."""

    def __init__(self, base: Chunked, factors: Array, axis: int) -> None:
        super().__init__(base, base.dtype, base.dims)
        self._factors, self._axis = factors.astype(np.float32), axis

    def _tile(self, rows: slice, columns: slice) -> Array:
        factors = self._factors[columns] if self._axis else self._factors[rows, None]
        return (self.base.read(rows, columns) * factors).astype(self.dtype.numpy(), copy=False)


class Joined(View):
    """A view that concatenates matrices of equal height along their columns."""

    def __init__(self, parts: Sequence[Chunked]) -> None:
        super().__init__(parts[0], parts[0].dtype, (parts[0].height, sum(part.width for part in parts)))
        self._parts = parts

    def _tile(self, rows: slice, columns: slice) -> Array:
        tiles, left = [], 0
        for part in self._parts:
            tiles.append(part.read(rows, slice(max(columns.start - left, 0), max(columns.stop - left, 0))))
            left += part.width
        return np.concatenate(tiles, axis=1)


class Reshaped(View):
    def __init__(self, base: Chunked, shape: Sequence[int]) -> None:
        super().__init__(base, base.dtype, shape)

    def _tile(self, rows: slice, columns: slice) -> Array:
        start, stop, width = rows.start * self.width, rows.stop * self.width, self.base.width
        first, last = start // width, -(-stop // width)
        inner = slice(start - first * width, stop - first * width)
        if last - first == 1:
            values = self.base.read(slice(first, last), inner)
        else:
            values = self.base.read(slice(first, last)).reshape(-1)[inner]
        return values.reshape(-1, self.width)[:, columns]


class Reinterpreted(View):
    """A view of packed bytes as a type of at most eight bits. It can be written or read whole, but not in part."""

    def _whole(self) -> ir.TensorProtocol:
        packed = self.base.read().reshape(-1)
        if self.dtype.bitwidth == 8:
            return ir.Tensor(packed.view(self.dtype.numpy()).reshape(self.dims))
        return ir.PackedTensor(packed, self.dtype, shape=self.shape)


class Deferred(Chunked):
    """A small tensor that takes a pass over a whole weight to compute, such as its per-column scales."""

    def __init__(self, find: Callable[[], Array], dtype: ir.DataType, shape: Sequence[int]) -> None:
        super().__init__(dtype, shape)
        self._find = find

    def _tile(self, rows: slice, columns: slice) -> Array:
        return self._find().reshape(self.height, self.width)[rows, columns]


@dataclass(frozen=True, eq=False)
class Computation:
    """A function from a band of `source`'s rows to those rows of several tensors, such as int8 values and scales."""

    source: Chunked
    compute: Callable[[slice], Sequence[Array]]


class Computed(Chunked):
    """One output of a `Computation`. The file writer runs the computation once for all its outputs."""

    def __init__(self, computation: Computation, index: int, dtype: ir.DataType, shape: Sequence[int]) -> None:
        super().__init__(dtype, shape)
        self.computation, self.index = computation, index

    def _tile(self, rows: slice, columns: slice) -> Array:
        bands = spans(rows.start, rows.stop, self.computation.source.band_height)
        tiles = [self.computation.compute(band)[self.index].reshape(-1, self.width)[:, columns] for band in bands]
        return np.concatenate(tiles)
