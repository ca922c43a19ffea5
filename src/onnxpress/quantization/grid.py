"""Types and checks that the per-channel and blockwise formats share."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onnxpress.errors import OnnxpressError
from onnxpress.graph.tensors import Chunked
from onnxpress.runtime.tensors import Array

# No scale is zero, or so near it that its reciprocal overflows.
SMALLEST_SCALE = np.float32(1e-30)


@dataclass(frozen=True)
class Grid:
    """The scale and zero point of each channel or block: a quantized value q stands for `(q - zero) * scale`."""

    scale: Array
    zero: Array | None  # None if the format is symmetric


@dataclass(frozen=True)
class Rounded:
    """A weight that is already quantized, with one channel per row and the zero point subtracted."""

    steps: Array
    grid: Grid


@dataclass(frozen=True)
class Encoded:
    codes: Chunked
    scale: Chunked
    zero: Chunked | None


def channels_and_depth(matrix: Chunked, channel_axis: int) -> tuple[int, int]:
    """Return the number of output channels, and the number of values in each."""
    return (matrix.width, matrix.height) if channel_axis else (matrix.height, matrix.width)


def floats(tensor: Chunked, rows: slice) -> Array:
    return tensor.read(rows).astype(np.float32, copy=False)


def require_finite(extremes: Array, name: str) -> None:
    if not np.isfinite(extremes).all():
        raise OnnxpressError(
            f"The weight {name!r} holds NaN or infinite values, so the model is probably damaged. "
            "Export it again, or leave that weight as it is with --exclude."
        )
