"""Tensors that are read from their source file on demand, without mmap, whose pages count as resident memory."""

from __future__ import annotations

import io
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxpress.errors import OnnxpressError
from onnxpress.graph.tensors import Chunked, spans
from onnxpress.runtime.tensors import Array

VARINT_BLOCK_BYTES = 1 << 18


def _fill(file: io.FileIO, offset: int, into: Array) -> None:
    file.seek(offset)
    view = into.data
    while view:
        count = file.readinto(view)
        if not count:
            raise OnnxpressError(f"{file.name!s} was cut short while it was being read. Try again.")
        view = view[count:]


def read_range(path: Path, offset: int, length: int) -> Array:
    data = np.empty(length, np.uint8)
    with io.FileIO(path) as file:
        _fill(file, offset, data)
    return data


class FileTensor(Chunked):
    """A tensor stored at an offset in a file, as little-endian values in row-major order."""

    in_file = True

    def __init__(self, path: Path, offset: int, dtype: ir.DataType, shape: Sequence[int]) -> None:
        super().__init__(dtype, shape)
        self.path, self.offset = path, offset

    def read_bytes(self, span: slice) -> Array:
        return read_range(self.path, self.offset + span.start, span.stop - span.start)

    def _whole(self) -> ir.TensorProtocol:
        if self.dtype.bitwidth < 8:
            return ir.PackedTensor(self.read_bytes(slice(0, self.nbytes)), self.dtype, shape=self.shape)
        return super()._whole()

    def _tile(self, rows: slice, columns: slice) -> Array:
        dtype = self.dtype.numpy()
        stride, height, width = self.width * dtype.itemsize, rows.stop - rows.start, columns.stop - columns.start
        data = np.empty((height, width * dtype.itemsize), np.uint8)
        start = self.offset + rows.start * stride + columns.start * dtype.itemsize
        with io.FileIO(self.path) as file:
            if width == self.width:
                _fill(file, start, data.reshape(-1))
            elif width:
                for index, row in enumerate(data):
                    _fill(file, start + index * stride, row)
        return data.view(dtype)


class VarintTensor(Chunked):
    """A tensor stored in a file as protobuf varints, which is how `int32_data` holds fp16, bf16 and small ints."""

    in_file = True

    def __init__(self, path: Path, span: slice, dtype: ir.DataType, shape: Sequence[int]) -> None:
        super().__init__(dtype, shape)
        self._path = path
        # Varints vary in length, so keep an index: where each block starts, and how many values precede it.
        self._offsets, self._counts = [span.start], [0]
        for block in spans(span.start, span.stop, VARINT_BLOCK_BYTES):
            ends = np.flatnonzero(read_range(path, block.start, block.stop - block.start) < 0x80)
            if len(ends):
                self._offsets.append(block.start + int(ends[-1]) + 1)
                self._counts.append(self._counts[-1] + len(ends))
        self.stored_values = self._counts[-1]

    def _tile(self, rows: slice, columns: slice) -> Array:
        tile = np.empty((rows.stop - rows.start, columns.stop - columns.start), self.dtype.numpy())
        for band in spans(rows.start, rows.stop, self.band_height):
            values = self._decode(band.start * self.width, band.stop * self.width)
            tile[band.start - rows.start : band.stop - rows.start] = values.reshape(-1, self.width)[:, columns]
        return tile

    def _decode(self, start: int, stop: int) -> Array:
        first = int(np.searchsorted(self._counts, start, "right")) - 1
        last = int(np.searchsorted(self._counts, stop, "left"))
        data = read_range(self._path, self._offsets[first], self._offsets[last] - self._offsets[first])
        ends = np.flatnonzero(data < 0x80)
        wanted = slice(start - self._counts[first], stop - self._counts[first])
        starts, ends = np.concatenate([[0], ends[:-1] + 1])[wanted], ends[wanted]
        dtype = self.dtype.numpy()
        values = np.zeros(len(starts), np.uint32)
        for group in range(-(-8 * dtype.itemsize // 7)):
            bits = (data[np.minimum(starts + group, ends)] & 0x7F).astype(np.uint32) << np.uint32(7 * group)
            values |= np.where(starts + group <= ends, bits, np.uint32(0))
        return values.astype(f"u{dtype.itemsize}").view(dtype)
