"""Read a program's tensors from the model's own files, and lay them out as the kernels read them."""

from __future__ import annotations

import base64
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from onnxpress.runtime.fused import memory
from onnxpress.runtime.fused import program as p
from onnxpress.runtime.fused.kernels.rows import FINE_LENGTH
from onnxpress.runtime.fused.sizes import Size, depth_and_width, require
from onnxpress.runtime.tensors import Array

_DTYPES = {"int8": "i1", "uint8": "u1", "float16": "<f2", "float32": "<f4"}
_MOST_GROWTH, _FREE_BYTES = 8, 1 << 26  # packed weights may take this multiple of their files' size, plus this slack
_LARGE_LAYER = 1 << 16  # a float layer with this many weights is packed in int16
_FINE_LENGTH = 0.98 * 2**31 / FINE_LENGTH  # the largest L2 norm of an int16 column whose dot products fit an int32
_BAND_BYTES = 1 << 20  # the bytes of a layer that are read at a time


@dataclass(frozen=True)
class Packed:
    panels: Array  # [panel, step along the depth, column, the numbers of one step]
    scales: Array | None = None
    totals: Array | None = None  # the sum of each column of int8 weights


class Weights:
    """Reads and packs a program's weights. Raises ValueError for a tensor that is not where the program says."""

    def __init__(self, files: Mapping[str, Path]) -> None:
        self._files = files

    def read(self, tensor: p.Tensor, rows: slice = slice(None)) -> Array:
        require(
            tensor.dtype in _DTYPES and 0 < len(tensor.shape) <= 3 and min(tensor.shape) > 0, "a tensor has no type"
        )
        dtype, (height, *others) = np.dtype(_DTYPES[tensor.dtype]), tensor.shape
        if not tensor.file:
            return np.frombuffer(base64.b64decode(tensor.base64, validate=True), dtype).reshape(tensor.shape)[rows]
        require(tensor.file in self._files, "a tensor is outside the model's files")
        path, row, (first, stop, _) = self._files[tensor.file], math.prod(others), rows.indices(height)
        require(0 <= tensor.offset <= path.stat().st_size - height * row * dtype.itemsize, "a tensor is cut short")
        values = np.fromfile(path, dtype, (stop - first) * row, offset=tensor.offset + first * row * dtype.itemsize)
        return values.reshape(stop - first, *others)

    def pack(self, layers: Sequence[tuple[p.Linear, Size]], panel: int) -> list[Packed]:
        """Pack the layers' weights into one contiguous block, in order, so that each layer prefetches the next."""
        keys = [
            (linear.weights, linear.scales, linear.is_transposed, linear.is_integer, x.width) for linear, x in layers
        ]
        distinct = dict(zip(keys, layers, strict=True))  # layers may share their weights
        shapes = {key: _panels_shape(*layer, panel) for key, layer in distinct.items()}
        sizes = [4 * math.prod(shape) for shape in shapes.values()]
        stored = sum(path.stat().st_size for path in self._files.values())
        require(sum(sizes) <= _MOST_GROWTH * stored + _FREE_BYTES, "the weights are larger than their files")
        blocks = np.split(memory.allocate(sum(sizes)), np.cumsum(sizes))
        packed = {}
        for (key, (linear, x)), block in zip(distinct.items(), blocks, strict=False):
            panels = block.view(_element(linear, x)).reshape(*shapes[key], -1)
            packed[key] = (self._integers if linear.is_integer else self._floats)(linear, panels, x)
        return [packed[key] for key in keys]

    def _integers(self, linear: p.Linear, panels: Array, x: Size) -> Packed:
        assert linear.scales is not None
        (_, width), panel = depth_and_width(linear, x), panels.shape[2]
        totals, (height, row) = np.zeros(len(panels) * panel, np.int32), linear.weights.shape
        step = max(_BAND_BYTES // row // panel, 1) * panel
        for first in range(0, height, step):
            band = self.read(linear.weights, slice(first, first + step))
            band, top, left = (band.T, 0, first) if linear.is_transposed else (band, first, 0)
            if any(short := (-len(band) % 4, -band.shape[1] % panel)):
                band = np.pad(band, [(0, count) for count in short])
            totals[left : left + band.shape[1]] += band.sum(0, np.int32)
            own = panels[left // panel :, top // 4 :][: band.shape[1] // panel, : len(band) // 4]
            for byte in range(4):
                own[..., byte] = band[byte::4].reshape(len(band) // 4, -1, panel).swapaxes(0, 1)
        scales = np.broadcast_to(self.read(linear.scales).reshape(-1), width)
        return Packed(panels, memory.for_kernel(scales, np.float32), memory.for_kernel(totals, np.float32))

    def _floats(self, linear: p.Linear, panels: Array, x: Size) -> Packed:
        (depth, width), values = depth_and_width(linear, x), self.read(linear.weights).astype(np.float32)
        scales = np.float32(1) if linear.scales is None else self.read(linear.scales).reshape(-1)
        if values.ndim == 3:
            values = ((values - 128) * np.reshape(scales, (width, -1, 1))).reshape(width, -1)[:, :depth].T
        else:
            values = (values.T if linear.is_transposed else values) * scales
        values, steps = np.tile(values, x.width // depth), None
        if panels.dtype == np.int16:
            require(bool(np.isfinite(values).all()), "a weight is not finite")
            lengths = np.linalg.norm(values, axis=0)
            steps = np.maximum(np.maximum(lengths / _FINE_LENGTH, np.abs(values).max(0) / FINE_LENGTH), 1e-30)
            values = np.rint(values / steps)
        count, height, panel, group = panels.shape
        values = np.pad(values, ((0, height * group - depth), (0, count * panel - values.shape[1])))
        panels[:] = values.reshape(height, group, count, panel).transpose(2, 0, 3, 1)
        return Packed(panels, None if steps is None else memory.for_kernel(steps, np.float32))


def _element(linear: p.Linear, x: Size) -> np.dtype[np.generic]:
    """Choose the packed type. In int16 a large float layer takes half the time and memory, and beats int8 by 30 dB."""
    depth, width = depth_and_width(linear, x)
    is_large = depth == x.width and depth * width >= _LARGE_LAYER
    return np.dtype(np.int8 if linear.is_integer else np.int16 if is_large else np.float32)


def _panels_shape(linear: p.Linear, x: Size, panel: int) -> tuple[int, int, int]:
    """Return the packed weights' shape, (panels, steps, columns), in 32-bit words."""
    depth, width = depth_and_width(linear, x)
    return -(-width * (x.width // depth) // panel), -(-depth * _element(linear, x).itemsize // 4), panel
