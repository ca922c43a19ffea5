"""Statistics of a linear layer's input, collected in memory that does not grow with the number of samples."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onnxpress.runtime.tensors import Array

_USUAL_ROWS = 512
_LOUDEST = 8  # a token's norm is capped at this many times the median


@dataclass(frozen=True)
class Statistics:
    samples: int
    count: int  # of tokens
    mean: Array
    variance: Array
    low: Array
    high: Array
    rows: Array  # a uniform random sample of the tokens
    covariance: Array | None
    length: float  # the samples' mean length in tokens, weighted by length

    def after(self, offsets: Array, factors: Array) -> Statistics:
        """Return the statistics of `(x - offsets) / factors`. The factors must be positive."""
        mean, low, high, rows = ((x - offsets) / factors for x in (self.mean, self.low, self.high, self.rows))
        covariance = None if self.covariance is None else self.covariance / factors / factors[:, None]
        return Statistics(
            self.samples, self.count, mean, self.variance / factors**2, low, high, rows, covariance, self.length
        )


class Accumulator:
    def __init__(self, width: int, with_covariance: bool, rows: int = _USUAL_ROWS, own_scales: bool = True) -> None:
        """Buffer `rows` tokens at a time, and keep a sample of as many. `own_scales` means per-token scales."""
        self._own_scales = own_scales
        self._random = np.random.default_rng(0)
        self._waiting = np.empty((rows, width), np.float32)
        self._waiting_count = self._samples = self._count = self._pairs = 0
        self._origin: Array | None = None  # subtracted from all rows, to avoid cancellation in fp32
        self._sum, self._squares = np.zeros(width), np.zeros(width)
        self._low, self._high = np.full(width, np.inf, np.float32), np.full(width, -np.inf, np.float32)
        self._products = np.zeros((width, width), np.float32) if with_covariance else None
        self._kept = np.empty((rows, width), np.float32)

    def add(self, values: Array) -> None:
        rows = values.reshape(-1, len(self._sum))
        self._samples += 1
        self._pairs += len(rows) ** 2
        while len(rows):
            taken, rows = np.split(rows, [len(self._waiting) - self._waiting_count])
            self._waiting[self._waiting_count : self._waiting_count + len(taken)] = taken
            self._waiting_count += len(taken)
            if self._waiting_count == len(self._waiting):
                self._flush()

    def result(self) -> Statistics | None:
        """Return the statistics, or None if no token was added or some value was not finite."""
        self._flush()
        if self._origin is None or not np.isfinite(self._squares).all():
            return None
        drift = (self._sum / self._count).astype(np.float32)
        if self._products is not None:
            self._products /= self._count
            self._products -= np.outer(drift, drift)
        variance = np.maximum(self._squares / self._count - drift**2, 0).astype(np.float32)
        rows = self._kept[: self._count]
        return Statistics(
            self._samples,
            self._count,
            self._origin + drift,
            variance,
            self._low,
            self._high,
            rows,
            self._products,
            self._pairs / self._count,
        )

    def _flush(self) -> None:
        rows, self._waiting_count = self._waiting[: self._waiting_count], 0
        if not len(rows):
            return
        # A language model's first token can be thousands of times larger than the rest. It gets a scale of its own, so
        # shrink it to keep it from dominating the statistics.
        sizes = np.linalg.norm(rows, axis=1, keepdims=True)
        if self._own_scales and (most := _LOUDEST * np.median(sizes)) > 0:
            rows *= most / np.maximum(sizes, most)
        # Reservoir sampling: the n-th row draws one of n slots, and is kept if that slot is in the reservoir.
        numbers, room = self._count + np.arange(len(rows)), len(self._kept)
        places = np.where(numbers < room, numbers, self._random.integers(0, numbers + 1))
        self._kept[places[places < room]] = rows[places < room]
        self._low, self._high = np.minimum(self._low, rows.min(0)), np.maximum(self._high, rows.max(0))
        if self._origin is None:
            self._origin = rows.mean(0)
        rows -= self._origin
        self._count += len(rows)
        self._sum += rows.sum(0)
        self._squares += np.einsum("ij,ij->j", rows, rows)
        if self._products is not None:
            self._products += rows.T @ rows
