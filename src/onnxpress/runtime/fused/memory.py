"""Aligned and padded allocation, for all memory that a kernel reads or writes."""

from __future__ import annotations

import math

import numpy as np
import numpy.typing as npt

from onnxpress.runtime.fused.kernels.instruction_sets import MOST_PANEL
from onnxpress.runtime.tensors import Array

LINE_BYTES = 64


def allocate(size: int) -> Array:
    """Return zeroed bytes aligned to a cache line. NumPy asks for huge pages for a large array."""
    spare = np.empty(size + LINE_BYTES, np.uint8)
    start = -address(spare) % LINE_BYTES
    spare.fill(0)
    return spare[start : start + size]


def zeros(shape: tuple[int, ...], dtype: npt.DTypeLike) -> Array:
    return allocate(math.prod(shape) * np.dtype(dtype).itemsize).view(dtype).reshape(shape)


def for_kernel(values: Array, dtype: npt.DTypeLike) -> Array:
    """Return a flat copy padded with zeros, since a kernel reads whole vectors and panels."""
    copy = zeros((in_panels(values.size) + MOST_PANEL,), dtype)
    copy[: values.size] = values.reshape(-1)
    return copy


def in_panels(width: int) -> int:
    return -(-width // MOST_PANEL) * MOST_PANEL


def address(array: Array) -> int:
    return int(array.__array_interface__["data"][0])
