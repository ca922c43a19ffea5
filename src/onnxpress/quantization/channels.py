"""Eight-bit quantization with one scale per channel or per tensor."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxpress.graph.tensors import Chunked, Computation, Computed, Deferred, InMemory
from onnxpress.quantization.grid import SMALLEST_SCALE, Encoded, Grid, Rounded, floats, require_finite
from onnxpress.runtime.tensors import Array

# AVX2 adds each two neighbouring products (255 * weight) in 16 bits, so two weights may sum to 128 at most.
PAIR_LIMIT = 128
# Rounding two numbers adds at most 1 to their sum, so a sum that was under 128 cannot pass it.
_PAIR_REACH = np.float32(PAIR_LIMIT - 0.01)


@dataclass(frozen=True)
class ChannelFormat:
    symmetric: bool = True  # int8 with zero point 0; else uint8 with a stored zero point
    per_tensor: bool = False
    bounded_pairs: bool = False  # keep neighbouring weights' sums within PAIR_LIMIT, for the integer kernel

    @property
    def dtype(self) -> ir.DataType:
        return ir.DataType.INT8 if self.symmetric else ir.DataType.UINT8

    def extremes(self, values: Array, channel_axis: int) -> tuple[Array, Array]:
        """Return the minimum and maximum that each channel's quantization range must cover."""
        along = 1 - channel_axis
        low, high = values.min(along, initial=0), values.max(along, initial=0)
        if self.bounded_pairs and self.symmetric and values.shape[along] > 1:
            rows = values.T if along else values
            sums = rows[:-1:2] + rows[1::2]
            sums_reach = np.maximum(sums.max(0), -sums.min(0))
            high = np.maximum(high, sums_reach * (np.float32(127) / _PAIR_REACH))
        return low, high

    def grid(self, low: Array, high: Array, name: str) -> Grid:
        require_finite(high / 2 - low / 2, name)
        if self.per_tensor:
            low, high = np.asarray(low.min()), np.asarray(high.max())
        if self.symmetric:
            return Grid(np.maximum(np.maximum(high, -low) / np.float32(127), SMALLEST_SCALE), None)
        scale = np.maximum(high / np.float32(255) - low / np.float32(255), SMALLEST_SCALE)
        return Grid(scale, np.rint(-low / scale).astype(np.uint8))

    def codes(self, values: Array, grid: Grid, channel_axis: int) -> Array:
        shape = (1, -1) if channel_axis else (-1, 1)
        steps = values * (np.float32(1) / grid.scale).reshape(shape)
        np.rint(steps, out=steps)
        if grid.zero is not None:
            steps += grid.zero.reshape(shape)
            np.clip(steps, 0, 255, out=steps)
        codes: Array = steps.astype(self.dtype.numpy())
        return codes

    def encode(self, matrix: Chunked, channel_axis: int, name: str) -> Encoded:
        """Quantize `matrix` lazily, keeping its shape: nothing is read until the result is."""
        if channel_axis == 0 and not self.per_tensor:
            return self._encode_in_one_pass(matrix, name)
        grid = _once(functools.partial(self._measure, matrix, channel_axis, name))
        work = Computation(matrix, lambda rows: [self.codes(floats(matrix, rows), grid(), channel_axis)])
        shape = () if self.per_tensor else (matrix.width,)
        return Encoded(
            Computed(work, 0, self.dtype, matrix.dims),
            Deferred(lambda: grid().scale, ir.DataType.FLOAT, shape),
            None if self.symmetric else Deferred(lambda: np.asarray(grid().zero), self.dtype, shape),
        )

    def adopt(self, rounded: Rounded, channel_axis: int) -> Encoded:
        zero = rounded.grid.zero
        codes = rounded.steps if zero is None else rounded.steps + zero.reshape(-1, 1)
        codes = codes.astype(self.dtype.numpy())
        return Encoded(
            InMemory(codes.T if channel_axis else codes),
            InMemory(np.asarray(rounded.grid.scale)),
            None if zero is None else InMemory(np.asarray(zero)),
        )

    def _encode_in_one_pass(self, matrix: Chunked, name: str) -> Encoded:
        def compute(rows: slice) -> Sequence[Array]:
            values = floats(matrix, rows)
            grid = self.grid(*self.extremes(values, 0), name)
            return [self.codes(values, grid, 0), grid.scale, *([] if grid.zero is None else [grid.zero])]

        work = Computation(matrix, compute)
        return Encoded(
            Computed(work, 0, self.dtype, matrix.dims),
            Computed(work, 1, ir.DataType.FLOAT, [matrix.height]),
            None if self.symmetric else Computed(work, 2, self.dtype, [matrix.height]),
        )

    def _measure(self, matrix: Chunked, channel_axis: int, name: str) -> Grid:
        low = high = np.zeros(1, np.float32)
        for rows in matrix.bands():
            band_low, band_high = self.extremes(floats(matrix, rows), channel_axis)
            if self.per_tensor:
                band_low, band_high = band_low.min(), band_high.max()
            low, high = np.minimum(low, band_low), np.maximum(high, band_high)
        return self.grid(low, high, name)


def _once(find: Callable[[], Grid]) -> Callable[[], Grid]:
    lock, cached = threading.Lock(), functools.cache(find)

    def get() -> Grid:
        with lock:
            return cached()

    return get
