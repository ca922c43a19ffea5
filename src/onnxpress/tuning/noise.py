"""The error that eight-bit activations add to one product, worked out on sampled tokens."""

from __future__ import annotations

import numpy as np

from onnxpress.graph.tensors import Array
from onnxpress.quantization.plan import Activations
from onnxpress.tuning.statistics import Statistics

_ZERO_POINTS = (8, 16, 24, 32, 48, 64, 80, 96, 160, 176, 192)
_WORTH_TWO_NODES = 0.93  # a lopsided range takes a minimum and a maximum
_HEADROOM = 1.2  # for inputs that go further than the samples did


def token_scales(rows: Array, zero_point: int) -> Array:
    above = rows.max(1) / (127 if zero_point == 128 else 255 - zero_point)
    scales: Array = np.maximum(np.maximum(above, -rows.min(1) / max(zero_point, 1e-9)), 1e-30)
    return scales


def best_per_token(rows: Array) -> Activations:
    """The zero point that gives the finest steps. It is never 0, which would lose any negative that came later."""
    extremes = np.stack([rows.min(1), rows.max(1)], axis=1).astype(np.float64)
    steps = {zero: float(np.square(token_scales(extremes, zero)).mean()) for zero in _ZERO_POINTS}
    steps[128] = float(np.square(token_scales(extremes, 128)).mean()) * _WORTH_TWO_NODES
    return Activations(min(steps, key=steps.__getitem__))


def best_fixed(seen: Statistics) -> Activations:
    low, high = min(float(seen.low.min()), 0) * _HEADROOM, max(float(seen.high.max()), 0) * _HEADROOM
    scale = max((high - low) / 254, 1e-30)
    return Activations(int(np.ceil(-low / scale)), float(np.float32(scale)))


def activation_noise(rows: Array, how: Activations, row_energy: Array) -> float:
    """The squared error in one token's output. `row_energy` is the sum of squares of each row of the weights."""
    scales = how.fixed_scale or token_scales(rows, how.zero_point)[:, None]
    errors = np.clip(np.rint(rows / scales), -how.zero_point, 255 - how.zero_point) * scales - rows
    return float(np.square(errors).mean(0) @ row_energy)
