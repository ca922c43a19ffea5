"""Data-free smoothing: even out a weight's rows before it is rounded, by x @ W == (x * f) @ (W / f).

An output channel has one scale, so a row of tiny weights would round to zero, though the feature that it multiplies may
be huge. The factors come from the weight alone, and are powers of two, so they add no error.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from onnxpress.graph.tensors import ALL, Chunked
from onnxpress.quantization.grid import channels_and_depth, floats
from onnxpress.runtime.tensors import Array

_HARMLESS_SPREAD = 8.0  # the ratio of the largest row peak to the smallest; it costs the smallest row three bits
_MOST_DOUBLINGS = 60  # a row that is smaller still is dead, and its factor could underflow


def input_factors(matrix: Chunked, channel_axis: int) -> Array | None:
    """Return a smoothing factor for each input feature, or None if their weights are already of similar size."""
    channels, depth = channels_and_depth(matrix, channel_axis)
    peaks, _ = _measure(matrix, channel_axis, depth, None)
    if not np.isfinite(peaks).all() or _is_even(peaks):  # rounding refuses a weight that is not finite
        return None
    # One large output channel would set every input's peak, so normalize the channels before measuring the inputs.
    loudness, peaks = np.zeros(channels), _nonzero(peaks)
    for inputs, outputs, sizes in _bands(matrix, channel_axis):
        loudness[outputs] += (sizes / peaks[inputs, None]).sum(0, dtype=np.float64)
    peaks, sums = _measure(matrix, channel_axis, depth, _nonzero((loudness / loudness.max()).astype(np.float32)))
    if _is_even(peaks):
        return None
    # Rescale a row only as far as its peak and its sum agree. Shrinking it for one outlier would coarsen the rest.
    doublings = np.rint(np.median([_doublings(peaks), _doublings(sums), np.zeros(depth)], axis=0))
    doublings[np.abs(doublings) <= 1] = 0
    factors: Array = np.exp2(np.clip(doublings, -_MOST_DOUBLINGS, _MOST_DOUBLINGS)).astype(np.float32)
    return factors if doublings.any() else None


def _doublings(sizes: Array) -> Array:
    """Return log2 of each size over the median size, and 0 for a size of zero."""
    usual = np.median(sizes[sizes > 0])
    doublings: Array = np.log2(np.where(sizes > 0, sizes, usual)) - np.log2(usual)
    return doublings


def _bands(matrix: Chunked, channel_axis: int) -> Iterator[tuple[slice, slice, Array]]:
    """Yield each band's range of inputs, its range of channels, and its magnitudes as [inputs, channels]."""
    for rows in matrix.bands():
        sizes = np.abs(floats(matrix, rows))
        yield (rows, ALL, sizes) if channel_axis else (ALL, rows, sizes.T)


def _measure(matrix: Chunked, channel_axis: int, depth: int, loudness: Array | None) -> tuple[Array, Array]:
    """Return the maximum and the sum of each input's weight magnitudes, with each channel divided by `loudness`."""
    peaks, sums = np.zeros(depth, np.float32), np.zeros(depth)
    for inputs, outputs, sizes in _bands(matrix, channel_axis):
        relative = sizes if loudness is None else sizes / loudness[outputs]
        peaks[inputs] = np.maximum(peaks[inputs], relative.max(1))
        sums[inputs] += relative.sum(1)
    return peaks, sums


def _is_even(peaks: Array) -> bool:
    return bool(peaks.max() / _HARMLESS_SPREAD <= peaks[peaks > 0].min(initial=np.inf))


def _nonzero(sizes: Array) -> Array:
    return np.where(sizes > 0, sizes, np.float32(1))
