"""Collect the covariances of each output projection's inputs and gradients, in one forward and backward pass.

The two covariances are the Kronecker factors of the Fisher information (K-FAC; Martens and Grosse, arXiv 1503.05671).
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir
import torch

from onnxpress.compression.pruning.blocks import Block
from onnxpress.compression.pruning.interpreter import Run, Tensor, Weights
from onnxpress.compression.pruning.moments import Moments
from onnxpress.progress import Progress

Given = Mapping[str, Tensor]  # one batch's values from outside the blocks
_TEMPERATURE = 2.0  # at 1, a confident classifier would be judged on its few uncertain rows alone
# A token's weight grows with its squared gradient, but only by this power: at 1, too few tokens would count.
_EMPHASIS, _LIGHTEST = 0.25, 0.05


@dataclass
class Seen:
    """The statistics that ranking and refitting need for one block."""

    hidden: Moments = field(default_factory=Moments)  # of the output projection's input
    gradients: Tensor = 0  # the sum of outer products of the gradients at the output projection's output
    power: float = 0  # the sum of squares of the gradients
    tokens: int = 0
    keys: int = 0
    # For refitting, by batch: each token's weight, and the original's result in bfloat16.
    weights: list[Tensor] = field(default_factory=list)
    results: list[Tensor] = field(default_factory=list)


def observe(
    blocks: Sequence[Block],
    answers: Sequence[ir.Value],
    are_classes: bool,
    batches: Sequence[Given],
    progress: Progress,
) -> list[Seen]:
    weights, seen, random = Weights(rounds=True), [Seen() for _ in blocks], torch.Generator().manual_seed(0)
    outputs = [block.output_projection.output for block in blocks]
    kept = [*outputs, *(value for block in blocks for value in (block.output_projection.input, block.result))]
    kept += [block.attention.key for block in blocks if block.attention]
    roots = {linear.input.name for block in blocks for linear in block.input_projections}
    for number, given in enumerate(batches):
        progress("Measuring what each head and neuron is worth", number / len(batches))
        run = Run(weights, {name: x.detach().requires_grad_(name in roots) for name, x in given.items()}, kept)
        probe = sum((run[value] * _direction(run[value].detach(), are_classes, random)).sum() for value in answers)
        gradients = torch.autograd.grad(probe, [run[value] for value in outputs], materialize_grads=True)
        for block, own, gradient in zip(blocks, seen, gradients, strict=True):
            _add(own, block, run, gradient.flatten(0, -2))
    return seen


def _direction(answer: Tensor, are_classes: bool, random: torch.Generator) -> Tensor:
    """Return a random vector to backpropagate. For class logits, its covariance is the softmax's Fisher matrix."""
    signs = torch.randint(0, 2, answer.shape, generator=random) * 2.0 - 1
    if not are_classes or answer.shape[-1] == 1:
        return signs
    shares = (answer / _TEMPERATURE).softmax(-1)
    if answer.shape[-1] == 2:  # with two classes, equal signs would give almost no gradient
        signs[..., 1] = -signs[..., 0]
    scaled = shares.sqrt() * signs
    return scaled - shares * scaled.sum(-1, keepdim=True)


def _add(seen: Seen, block: Block, run: Run, gradient: Tensor) -> None:
    power = gradient.square().sum(1)
    seen.power, seen.tokens = seen.power + float(power.sum()), seen.tokens + len(power)
    weights = (power / max(seen.power / seen.tokens, 1e-30)) ** _EMPHASIS + _LIGHTEST
    seen.hidden.add(weights, run[block.output_projection.input].detach().flatten(0, -2))
    seen.gradients = seen.gradients + gradient.T @ gradient
    seen.weights.append(weights)
    seen.results.append(run[block.result].detach().bfloat16())
    seen.keys += run[block.attention.key].shape[:2].numel() if block.attention else 0
