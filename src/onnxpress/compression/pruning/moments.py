"""Weighted means and covariances, in memory that does not grow with the number of rows."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from onnxpress.compression.pruning.interpreter import Tensor

_ROWS_AT_A_TIME = 1024
_LEAST_DAMPING = 0.001
_ROUNDING = 1e-8  # a variance under this share of the mean square may be only rounding


@dataclass(frozen=True)
class Covariances:
    mean: Tensor
    target_mean: Tensor
    covariance: Tensor
    cross: Tensor  # the covariance between the rows and the targets
    rows: float  # the effective sample size, given the rows' weights

    def damped(self, strength: float) -> Tensor:
        """Return the covariance with a ridge added. The ridge is larger with few rows per channel, which are noisy."""
        variances = self.covariance.diagonal()
        share = _LEAST_DAMPING + strength * len(variances) / self.rows
        # Rows can be constant, as the pooled token's are once every attention block before it has been removed.
        floor = _ROUNDING * self.mean.square().mean() + 1e-20
        return self.covariance + torch.diag((share * (variances + 0.1 * variances.mean())).clamp(min=floor))


class Moments:
    def __init__(self) -> None:
        self._waiting: list[tuple[Tensor, ...]] = []
        self._origin: Tensor = None  # subtracted from all rows, to avoid cancellation in fp32
        self._sums: list[Tensor] = []

    def add(self, weights: Tensor, rows: Tensor, targets: Tensor = None) -> None:
        self._waiting.append((weights, rows, rows[:, :0] if targets is None else targets))
        if sum(len(item[0]) for item in self._waiting) >= _ROWS_AT_A_TIME:
            self._flush()

    def result(self) -> Covariances:
        """Return the means and covariances. This frees the sums, so it can be called only once."""
        self._flush()
        (total, squares, rows, targets, own, cross), self._sums = self._sums, []
        drift, target = rows / total, targets / total
        covariances = own / total - drift.outer(drift), cross / total - drift.outer(target)
        return Covariances(self._origin + drift, target, *covariances, float(total**2 / squares))

    def _flush(self) -> None:
        if not self._waiting:
            return
        weights, rows, targets = (torch.cat(parts) for parts in zip(*self._waiting, strict=True))
        self._waiting, self._origin = [], rows.mean(0) if self._origin is None else self._origin
        rows, roots = rows - self._origin, weights.sqrt()[:, None]
        scaled = rows * roots
        own = torch.from_numpy(scaled.numpy().T @ scaled.numpy())  # NumPy computes only half of a symmetric product
        sums = [
            weights.sum(),
            weights.square().sum(),
            weights @ rows,
            weights @ targets,
            own,
            scaled.T @ (targets * roots),
        ]
        self._sums = [old.add_(new) for old, new in zip(self._sums, sums, strict=True)] if self._sums else sums
