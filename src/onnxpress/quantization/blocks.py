"""Blockwise quantization: four or eight bits a value and one scale per block, in MatMulNBits' layout."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxpress.errors import OnnxpressError
from onnxpress.graph.tensors import BAND_VALUES, Chunked, Computation, Computed, InMemory, Reinterpreted, spans
from onnxpress.quantization.grid import SMALLEST_SCALE, Encoded, Grid, Rounded, floats, require_finite
from onnxpress.runtime.tensors import Array

# At four bits it pays to clip a block's extreme a little, or to leave it room. These divisors of the scale are tried.
_SYMMETRIC_STRETCHES = (1.0, 0.87, 0.94, 1.05, 1.11, 1.19, -0.87, -0.94)
_ASYMMETRIC_STRETCHES = (1.0, 0.96, 1.04, 1.08, 1.13, 1.2)


@dataclass(frozen=True)
class BlockFormat:
    bits: int
    size: int
    symmetric: bool = True  # the zero point is the middle of the range, and is not stored
    scale_dtype: ir.DataType = ir.DataType.FLOAT
    for_dequantize: bool = False  # stored as DequantizeLinear reads it: a matrix of ONNX's own 4-bit or 8-bit types

    @property
    def middle(self) -> int:
        return 1 << self.bits - 1

    @property
    def top(self) -> int:
        return (1 << self.bits) - 1

    def block_count(self, width: int) -> int:
        # ONNX packs four-bit zero points without a break between rows, so each row needs an even number of them.
        multiple = 2 if self.for_dequantize and self.bits == 4 and not self.symmetric else 1
        return -(-width // (self.size * multiple)) * multiple

    def round(self, values: Array, name: str) -> Rounded:
        """Quantize `values`, which have one channel per row. The integers are padded to whole blocks."""
        height, count = len(values), self.block_count(values.shape[1])
        # With a block down each column, NumPy reduces many blocks at a time instead of a few values.
        if count * self.size != values.shape[1]:
            values = np.pad(values, ((0, 0), (0, count * self.size - values.shape[1])))
        columns = np.ascontiguousarray(values.reshape(height, count, self.size).transpose(2, 0, 1))
        columns = columns.reshape(self.size, -1)
        scale, zero = self._search(columns, name)
        steps = self._steps(columns, scale, zero, np.empty_like(columns)).astype(np.int16)
        grid = Grid(scale.reshape(height, count), None if zero is None else zero.reshape(height, count))
        return Rounded(steps.T.reshape(height, -1), grid)

    def pack(self, rounded: Rounded) -> list[Array]:
        """Return the packed integers, the scales and any zero points, as they are stored."""
        scale, zero = rounded.grid.scale, rounded.grid.zero
        offset = self.middle if zero is None else zero.astype(np.int16)[..., None]
        codes = (rounded.steps.reshape(*scale.shape, self.size) + offset).astype(np.uint8)
        if self.for_dequantize and self.symmetric:  # its default zero point is 0, so the values must be signed
            codes ^= self.middle
        stored = [self._squeeze(codes), scale.astype(self.scale_dtype.numpy())]
        return stored if zero is None else [*stored, self._squeeze(zero.astype(np.uint8))]

    def encode(self, matrix: Chunked, name: str) -> Encoded:
        """Quantize `matrix`, which has one channel per row, lazily: nothing is read until the result is."""

        def compute(rows: slice) -> Sequence[Array]:
            values = floats(matrix, rows)
            parts = spans(0, len(values), max(1, BAND_VALUES // 4 // matrix.width))  # the search stays in cache
            packed = [self.pack(self.round(values[part], name)) for part in parts]
            return [np.concatenate(arrays) for arrays in zip(*packed, strict=True)]

        work, count = Computation(matrix, compute), self.block_count(matrix.width)
        zero_shape = (matrix.height, -(-count * self.bits // 8))
        return self._encoded(
            Computed(work, 0, ir.DataType.UINT8, (matrix.height, count, self.size * self.bits // 8)),
            Computed(work, 1, self.scale_dtype, (matrix.height, count)),
            None if self.symmetric else Computed(work, 2, ir.DataType.UINT8, zero_shape),
        )

    def adopt(self, rounded: Rounded) -> Encoded:
        return self._encoded(*map(InMemory, self.pack(rounded)))

    def _encoded(self, codes: Chunked, scale: Chunked, zero: Chunked | None = None) -> Encoded:
        """Give the packed bytes the type and shape that their operator reads."""
        if self.for_dequantize:
            dtype = ir.DataType[f"{'' if self.symmetric else 'U'}INT{self.bits}"]
            codes = Reinterpreted(codes, dtype, (scale.height, scale.width * self.size))
            zero = None if zero is None else Reinterpreted(zero, dtype, scale.dims)
        return Encoded(codes, scale, zero)

    def _squeeze(self, codes: Array) -> Array:
        """Pack four-bit values two to a byte, the first in the low bits."""
        if self.bits == 8:
            return codes
        if codes.shape[-1] % 2:
            codes = np.pad(codes, ((0, 0), (0, 1)))
        packed: Array = codes[..., ::2] | (codes[..., 1::2] << 4)
        return packed

    def _search(self, columns: Array, name: str) -> tuple[Array, Array | None]:
        """Return each block's scale and zero point. At four bits, pick the candidate with the least squared error."""
        low, high = columns.min(0, initial=0), columns.max(0, initial=0)
        require_finite(high / 2 - low / 2, name)
        candidates = self._candidates(low, high)
        best_scale, best_zero = next(self._candidates(low, high))
        best_fit, steps = np.zeros_like(low), np.empty_like(columns)
        for scale, zero in candidates if self.bits == 4 else ():
            self._steps(columns, scale, zero, steps)
            # For given integers q the best scale is x.q / q.q, which takes (x.q)^2 / q.q off the squared error.
            overlap = np.einsum("ij,ij->j", columns, steps)
            energy = np.maximum(np.einsum("ij,ij->j", steps, steps), 1)
            fit = np.abs(overlap) / np.sqrt(energy)
            better = fit > best_fit
            best_fit, best_scale = np.maximum(fit, best_fit), np.where(better, overlap / energy, best_scale)
            if zero is not None and best_zero is not None:
                best_zero = np.where(better, zero, best_zero)
        return self._storable(best_scale, name), best_zero

    def _candidates(self, low: Array, high: Array) -> Iterator[tuple[Array, Array | None]]:
        if self.symmetric:
            # There is one more negative step than positive, so the scale's sign gives it to the larger extreme.
            scale = np.where(high > -low, high, low) / np.float32(-self.middle if self.bits == 4 else self.middle - 1)
            for stretch in _SYMMETRIC_STRETCHES:
                yield _nonzero(scale / np.float32(stretch)), None
        else:
            scale = _nonzero(high / np.float32(self.top) - low / np.float32(self.top))
            for stretch in _ASYMMETRIC_STRETCHES:
                zero = np.rint(self.top / 2 - (high + low) / scale * np.float32(stretch / 2))
                yield scale / np.float32(stretch), np.clip(zero, 0, self.top)

    def _steps(self, columns: Array, scale: Array, zero: Array | None, out: Array) -> Array:
        np.multiply(columns, np.float32(1) / scale, out=out)
        np.rint(out, out=out)
        if zero is None:
            np.clip(out, np.float32(-self.middle), np.float32(self.middle - 1), out=out)
        else:
            np.minimum(np.maximum(out, -zero, out=out), self.top - zero, out=out)
        return out

    def _storable(self, scale: Array, name: str) -> Array:
        """Round the scale to its storage type, so that values are quantized with exactly the scale that is stored."""
        if self.scale_dtype != ir.DataType.FLOAT16:
            return _nonzero(scale)
        if np.abs(scale).max() * self.top > np.finfo(np.float16).max:
            raise OnnxpressError(f"The weight {name!r} is too large for fp16. Use int4, or --exclude that weight.")
        stored = scale.astype(np.float16)
        return np.where(stored == 0, np.finfo(np.float16).smallest_subnormal, stored).astype(np.float32)


def _nonzero(scale: Array) -> Array:
    return np.where(np.abs(scale) < SMALLEST_SCALE, SMALLEST_SCALE, scale)
