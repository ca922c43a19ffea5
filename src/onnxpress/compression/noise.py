"""Choose how to quantize a linear layer's input, by estimating the error on sampled tokens."""

from __future__ import annotations

import numpy as np

from onnxpress.compression.statistics import Statistics
from onnxpress.quantization.plan import Activations
from onnxpress.runtime.tensors import Array

_ZERO_POINTS = (12, 28, 48, 88, 168)
_WORTH_LOPSIDED = 0.9  # favours 128: any other zero point costs one more tensor on every call
_WORTH_A_PASS = 0.8  # favours a known lower bound, which saves a pass over the activations
_FLOOR_ROOM = 1.02
_CAUTION = 3.0  # the weight of clipping error, since real inputs will exceed the samples' range


def token_scales(rows: Array, how: Activations) -> Array:
    below = -(rows.min(1) if how.lowest is None else how.lowest) / how.zero_point
    scales: Array = np.maximum(np.maximum(rows.max(1) / (255 - how.zero_point), below), 1e-30)
    return scales


def best_per_token(rows: Array, lowest: float | None = None) -> Activations:
    """Choose the zero point with the finest per-token scales for its cost. `lowest` is the input's lower bound."""
    options = {Activations(): _WORTH_LOPSIDED} | {Activations(zero): 1.0 for zero in _ZERO_POINTS}
    if lowest is not None:
        options |= {Activations(zero, min(lowest, 0) * _FLOOR_ROOM): _WORTH_A_PASS for zero in _ZERO_POINTS}
    extremes = np.stack([rows.min(1), rows.max(1)], axis=1).astype(np.float64)
    return min(options, key=lambda how: float(np.square(token_scales(extremes, how)).mean()) * options[how])


def best_fixed(seen: Statistics, row_energy: Array) -> Activations:
    """Choose the static activation scale with the least error. Clipping a few outliers buys finer steps elsewhere."""
    lows, low_errors = _ends(-seen.rows, -seen.low, seen.count, row_energy)
    highs, high_errors = _ends(seen.rows, seen.high, seen.count, row_energy)
    rounding = ((lows[:, None] + highs) / 255) ** 2 / 12 * float(row_energy.sum())
    low, high = np.unravel_index((rounding + _CAUTION * (low_errors[:, None] + high_errors)).argmin(), rounding.shape)
    scale = (lows[low] + highs[high]) / 254
    return Activations(int(np.ceil(lows[low] / scale)), static_scale=float(np.float32(scale)))


def _ends(rows: Array, extremes: Array, count: int, row_energy: Array) -> tuple[Array, Array]:
    """Return candidates for the range's upper end, and the error that clipping at each would add."""
    ends = np.linspace(0.5, 1, 16) * max(float(extremes.max()), 1e-30)
    tokens, channels = np.nonzero(rows > ends[0])
    # The sampled tokens stand for the common values, and each channel's extreme for one token in `count`.
    common = np.square(np.maximum(rows[tokens, channels] - ends[:, None], 0)) @ row_energy[channels] / len(rows)
    rare = np.square(np.maximum(extremes - ends[:, None], 0)) @ row_energy / count
    return ends, common + rare


def activation_noise(rows: Array, how: Activations, row_energy: Array) -> float:
    """Estimate the squared error that quantizing `rows` adds to a token's output. `row_energy` is (W**2).sum(1)."""
    scales = how.static_scale or token_scales(rows, how)[:, None]
    errors = np.clip(np.rint(rows / scales), -how.zero_point, 255 - how.zero_point) * scales - rows
    return float(np.square(errors).mean(0) @ row_energy)
