"""GPTQ (Frantar et al., arXiv 2210.17323) in its LDL form: later rows make up for each row's rounding error."""

from __future__ import annotations

import contextlib

import numpy as np

from onnxpress.compression.statistics import Statistics
from onnxpress.quantization.blocks import BlockFormat
from onnxpress.quantization.channels import PAIR_LIMIT, ChannelFormat
from onnxpress.quantization.grid import Grid, Rounded
from onnxpress.quantization.plan import Format
from onnxpress.runtime.tensors import Array

_ROWS_AT_A_TIME = 64
_LEAST_DAMPING, _DAMPING = 0.01, 0.5


def round_weights(weights: Array, format: Format, seen: Statistics, name: str) -> tuple[Rounded, Array]:
    """Quantize `weights`, which is [input channels, outputs]. Return the result and its dequantized floats."""
    depth, width = weights.shape
    grid, group, (least, most) = _grid(weights, format, name)
    scale = np.broadcast_to(grid.scale.T, (-(-depth // group), width)) if group == depth else grid.scale.T.copy()
    zero = np.zeros(scale.shape, np.float32) + (0 if grid.zero is None else grid.zero.T)
    inverse, lows, highs = 1 / scale, least - zero, most - zero
    paired = isinstance(format, ChannelFormat) and format.bounded_pairs and format.symmetric

    order = np.argsort(-seen.variance, kind="stable")  # highest variance first, while most rows can still compensate
    feedback = _feedback(seen, order)
    steps, errors = np.zeros((depth + depth % 2, width), np.float32), np.zeros((depth, width), np.float32)
    for start in range(0, depth, _ROWS_AT_A_TIME):
        stop = min(start + _ROWS_AT_A_TIME, depth)
        wanted = weights[order[start:stop]]
        if feedback is not None:
            wanted += feedback[start:stop, :start] @ errors[:start]
        for place, row in enumerate(order[start:stop], start):
            value, block = wanted[place - start], row // group
            if feedback is not None:
                value += feedback[place, start:place] @ errors[start:place]
            chosen = np.minimum(np.maximum(np.rint(value * inverse[block]), lows[block]), highs[block])
            if paired:  # an unrounded neighbour counts as 0, and is limited when its turn comes
                chosen = np.minimum(np.maximum(chosen, -PAIR_LIMIT - steps[row ^ 1]), PAIR_LIMIT - steps[row ^ 1])
            steps[row], errors[place] = chosen, weights[row] - chosen * scale[block]

    restored = steps[:depth] * scale[np.arange(depth) // group]
    padded = np.zeros((width, len(scale) * group), np.int16)
    padded[:, :depth] = steps[:depth].T
    return Rounded(padded, grid), restored


def _grid(weights: Array, format: Format, name: str) -> tuple[Grid, int, tuple[int, int]]:
    """Return the round-to-nearest grid, the number of rows that share a scale, and the range of the integer codes."""
    if isinstance(format, BlockFormat):
        codes = (-format.middle, format.middle - 1) if format.symmetric else (0, format.top)
        return format.round(weights.T, name).grid, format.size, codes
    return format.grid(*format.extremes(weights, 1), name), len(weights), (-127, 127) if format.symmetric else (0, 255)


def _feedback(seen: Statistics, order: Array) -> Array | None:
    """Return the error feedback matrix, whose row k says how much of each earlier row's error weight row k absorbs."""
    if seen.covariance is None:
        return None
    deviation = np.sqrt(seen.variance + 1e-3 * np.median(seen.variance) + 1e-30)[order[::-1]]
    correlation = seen.covariance[np.ix_(order[::-1], order[::-1])] / deviation / deviation[:, None]
    # With few tokens per channel, much of the measured correlation is noise, so the damping grows.
    factor = _damped_root(correlation, max(_LEAST_DAMPING, _DAMPING * len(order) / seen.count)) * deviation[:, None]
    return np.ascontiguousarray((factor / np.diag(factor)).T[::-1, ::-1], np.float32)


def _damped_root(correlation: Array, damping: float) -> Array:
    """Return the Cholesky factor, raising the damping until it exists: nearly constant channels can make it fail."""
    np.clip(correlation, -1, 1, out=correlation)
    while True:  # it ends at the latest when the diagonal outweighs the rest of its row
        np.fill_diagonal(correlation, 1 + damping)
        with contextlib.suppress(np.linalg.LinAlgError):
            return np.linalg.cholesky(correlation)
        damping *= 4
