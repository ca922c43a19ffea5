"""Refit a pruned graph by ridge regression, block after block.

Each block's output projection is fitted so that the pruned residual stream matches the original's. It thereby also
makes up for what earlier blocks lost, as in K-prune (Park et al., arXiv 2308.03449).
"""

from __future__ import annotations

from collections.abc import Sequence

import torch

from onnxpress.compression.pruning.cutting import Cut, set_values
from onnxpress.compression.pruning.interpreter import Run, Weights
from onnxpress.compression.pruning.moments import Moments
from onnxpress.compression.pruning.sensitivity import Given, Seen
from onnxpress.graph.edit import is_used, other_operand
from onnxpress.graph.layers import linear_behind
from onnxpress.progress import Progress

_RIDGE = 0.4


def refit(cuts: Sequence[Cut], seen: Sequence[Seen], batches: Sequence[Given], stage: str, progress: Progress) -> None:
    weights = Weights(rounds=True)  # pruning's own error is over ten times that of bfloat16
    runs = [Run(weights, given) for given in batches]
    for number, (cut, own) in enumerate(zip(cuts, seen, strict=True)):
        progress(stage, number / len(cuts))
        if is_used(cut.result):  # it is unused if only a removed block read it
            with torch.no_grad():
                _refit_block(cut, own, runs, weights)


def _refit_block(cut: Cut, seen: Seen, runs: Sequence[Run], weights: Weights) -> None:
    linear, add, moments = linear_behind(cut.output), cut.result.producer(), Moments()
    skip = other_operand(add, cut.output) if add and cut.result is not cut.output else None
    for run, token_weights, result in zip(runs, seen.weights, seen.results, strict=True):
        wanted = (result.float() if skip is None else result - run[skip]).flatten(0, -2)
        moments.add(token_weights, run[linear.input].flatten(0, -2) if linear else wanted[:, :0], wanted)
    found, fitted = moments.result(), {}
    if linear is None:
        fitted[cut.output] = found.target_mean
    else:
        assert linear.bias is not None
        # The ridge pulls towards the layer's current weights, and not towards zero.
        start, factor = weights[linear.weight], torch.linalg.cholesky(found.damped(_RIDGE).double())
        change = torch.cholesky_solve((found.cross - found.covariance @ start).double(), factor).float()
        fitted = {linear.weight: start + change, linear.bias: found.target_mean - found.mean @ (start + change)}
    for value, tensor in fitted.items():
        weights[value] = tensor
        set_values(value, tensor.numpy())
