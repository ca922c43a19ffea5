"""Find the sizes that each block can be cut to, and the error that each would add to the model's output.

Heads and neurons go in the order of Optimal Brain Surgeon (Hassibi and Stork, 1993), as in ZipLM (Kurtic et al., arXiv
2302.04089). The values of the remaining heads can also be narrowed, to the directions that matter most to the output.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch

from onnxpress.compression.pruning.blocks import Block, is_plain_linear
from onnxpress.compression.pruning.interpreter import Tensor
from onnxpress.compression.pruning.sensitivity import Seen
from onnxpress.graph.edit import weight_of
from onnxpress.runtime.fused.memory import in_panels

# Integer kernels work on 16 columns at a time.
_NEURON_STEP, _HEAD_STEP = 32, 16
_SHORTLIST = 4  # each step considers this many times as many neurons as it removes
_TOKENS_FOR_LOADING = 4  # reading a weight from memory takes as long as multiplying this many tokens by it
_DAMPING = 0.1


@dataclass(frozen=True)
class Size:
    units: int  # neurons, or key heads
    value_size: int = 0  # the width of each value head


@dataclass(frozen=True)
class Option:
    size: Size
    work: float  # multiply-adds for one sample
    error: float  # what it adds to the answers' squared error, to first order


@dataclass(frozen=True)
class Narrowing:
    """A low-rank map of each head's values: `x @ down[..., :n] @ up[..., :n].mT` is the best one of rank n."""

    down: Tensor
    up: Tensor
    errors: Tensor  # the error of leaving out each direction


@dataclass(frozen=True)
class Ranking:
    order: list[int]  # the units, with the most important first
    options: list[Option]  # the unpruned block comes first
    values: Narrowing | None = None


def rank(block: Block, seen: Seen, samples: int, narrows: bool) -> Ranking:
    covariance = seen.hidden.result().damped(_DAMPING)
    # Weighting by the gradients' covariance makes a plain sum of squares estimate the error in the model's output.
    stored = weight_of(block.output_projection.weight)
    weights = torch.from_numpy(np.array(stored.read())) @ _root(seen.gradients / samples)
    inverse = torch.cholesky_inverse(torch.linalg.cholesky(covariance.double())).float()
    tokens, outputs = seen.tokens / samples + _TOKENS_FOR_LOADING, weights.shape[1]
    depths = [weight_of(linear.weight).height for linear in block.input_projections]
    if (attention := block.attention) is None:
        order, errors = _removal_order(inverse, weights, 1, _NEURON_STEP)
        work, width = tokens * (sum(depths) + outputs), max(errors)
        # The fused kernels compute whole panels of columns, so a part of one costs as much as all of it.
        options = [Option(Size(units), min(in_panels(units), width) * work, error) for units, error in errors.items()]
        return Ranking(order, [option for option in options if option.size.units or block.skip is not None])

    order, errors = _removal_order(inverse, weights, attention.group * attention.value_size, 1)
    values, sizes = None, [attention.value_size]
    if narrows and attention.group == 1 and is_plain_linear(attention.value):
        by_head = weights.unflatten(0, (attention.heads, -1))
        values = _narrowing(_diagonal_blocks(covariance, attention.value_size), by_head @ by_head.mT)
        sizes += range(_HEAD_STEP, attention.value_size, _HEAD_STEP)[::-1]
    # The work for one channel of a key head: its linear layers, plus attention, which runs in float at half speed.
    length = seen.keys / samples
    shared = (length + _TOKENS_FOR_LOADING) * depths[-1] + 2 * attention.group * length * seen.tokens / samples
    key_work, value_work = (shared + attention.group * tokens * width for width in (depths[0], outputs))
    options = [
        Option(
            Size(units, size),
            units * (attention.size * key_work + size * value_work),
            error + (float(values.errors[order[:units], size:].sum()) if values else 0),
        )
        for units, error in errors.items()
        for size in sizes
    ]
    return Ranking(order, [option for option in options if option.size.units or block.skip is not None], values)


def _removal_order(inverse: Tensor, weights: Tensor, width: int, step: int) -> tuple[list[int], dict[int, float]]:
    """Return the units of `width` channels, most important first, and the total error for each number of units kept."""
    left, gone = torch.arange(len(inverse) // width), list[int]()
    errors = {len(left): 0.0}
    while len(left):
        going = _cheapest(inverse, weights, width, len(left) % step or step)
        channels = (going[:, None] * width + torch.arange(width)).flatten()
        stays = torch.ones(len(left), dtype=torch.bool).index_fill(0, going, False)
        others = stays.repeat_interleave(width).nonzero().flatten()
        # The remaining channels absorb the part of the removed ones that they can predict.
        own, coupling = inverse[channels][:, channels].double(), inverse[channels][:, others]
        shift = torch.linalg.solve(own, weights[channels].double()).float()
        errors[int(stays.sum())] = errors[len(left)] + max(float((weights[channels] * shift).sum()), 0)
        weights = weights[others].addmm_(coupling.T, shift, alpha=-1)
        solved = torch.linalg.solve(own, coupling.double()).float()
        inverse = inverse[others].index_select(1, others).addmm_(coupling.T, solved, alpha=-1)
        gone, left = gone + left[going].tolist(), left[stays]
    return gone[::-1], errors


def _cheapest(inverse: Tensor, weights: Tensor, width: int, count: int) -> Tensor:
    if width > 1:
        by_unit = weights.unflatten(0, (-1, width))
        costs = (torch.linalg.solve(_diagonal_blocks(inverse, width), by_unit) * by_unit).sum((1, 2))
        return costs.argsort(stable=True)[:count]
    # Pick greedily from a shortlist, since of two redundant neurons each is cheap only while the other stays.
    listed = (weights.square().sum(1) / inverse.diagonal()).argsort(stable=True)[: _SHORTLIST * count]
    own, rows, chosen = inverse[listed][:, listed].double().numpy(), weights[listed].double().numpy(), list[int]()
    for _ in range(count):
        costs = np.einsum("ij,ij->i", rows, rows) / np.maximum(own.diagonal(), 1e-30)
        costs[chosen] = np.inf
        chosen.append(best := int(costs.argmin()))
        shares = own[:, best, None] / own[best, best]
        rows, own = rows - shares * rows[best], own - shares * own[best]
    return listed[chosen]


def _narrowing(covariances: Tensor, metric: Tensor) -> Narrowing:
    """Find each head's low-rank map from the [heads, size, size] covariances of its values and of their gradients."""
    root = torch.linalg.cholesky(covariances.double())
    errors, directions = (part.flip(-1) for part in torch.linalg.eigh(root.mT @ metric.double() @ root))
    down, up = torch.linalg.solve(root.mT, directions), root @ directions
    return Narrowing(down.float(), up.float(), errors.clamp(min=0).float())


def _diagonal_blocks(matrix: Tensor, width: int) -> Tensor:
    return matrix.reshape(-1, width, len(matrix) // width, width).diagonal(dim1=0, dim2=2).permute(2, 0, 1)


def _root(matrix: Tensor) -> Tensor:
    values, vectors = torch.linalg.eigh(matrix)
    return vectors * values.clamp(min=0).sqrt()
