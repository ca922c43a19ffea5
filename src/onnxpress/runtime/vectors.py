"""Shorten and normalize an embedder's vectors."""

from __future__ import annotations

import numpy as np

from onnxpress.call import Call
from onnxpress.errors import OnnxpressError
from onnxpress.runtime.tensors import Array

_UNIT_TOLERANCE = 1e-3  # fp16 keeps a length of 1 this well


def unit(vectors: Array) -> Array:
    scaled: Array = vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-30)
    return scaled


def is_unit(vector: Array) -> bool:
    return abs(float(np.linalg.norm(vector)) - 1) < _UNIT_TOLERANCE


def shaped(vector: Array, call: Call) -> Array:
    """Apply the call's `dimensions` and `normalize`. By default, a unit vector is normalized again after the cut."""
    if (call.dimensions or 0) > len(vector):
        raise OnnxpressError(f"--dimensions may be at most {len(vector):,}, the size of this model's vectors.")
    normalizes = is_unit(vector) if call.normalize is None else call.normalize
    return unit(vector[: call.dimensions]) if normalizes else vector[: call.dimensions]
