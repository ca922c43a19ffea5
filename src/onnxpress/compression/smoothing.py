"""SmoothQuant-style smoothing (Xiao et al., arXiv 2211.10438): x @ W == (x / s) @ (s * W).

A few outlier channels set each token's scale, and leave the others few quantization levels. Dividing each channel by a
factor moves that difficulty into the weights. The factors are chosen to minimise the sum of both errors.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxpress.compression.hadamard import BLOCK, mixed, mixed_statistics
from onnxpress.compression.noise import activation_noise, best_per_token
from onnxpress.compression.statistics import Statistics
from onnxpress.graph.edit import (
    Builder,
    constant,
    has_one_use,
    insert_after,
    kind,
    made_by,
    optional,
    other_operand,
    replace,
    weight_of,
)
from onnxpress.graph.layers import Linear, linear_behind
from onnxpress.graph.tensors import Scaled
from onnxpress.rewrites.scales import absorb, absorb_offsets
from onnxpress.runtime.tensors import Array

# The p-norm of this order stands in for the maximum, since it is smooth and has a cheap gradient.
_ORDER = 8
_ROUNDS = 40
_WIDEST_FACTOR = 30.0
_ENOUGH_TO_AMPLIFY = 32  # the fewest samples that justify scaling a channel up
_MAX_COLUMNS = 768
# A change is used only if it cuts the error to this share: when it folds into a neighbour, when it needs a pass over
# the activations, and when it needs a rotation.
_WORTH_FOLDING, _WORTH_A_PASS, _WORTH_ROTATING = 0.9, 0.75, 0.7
_GPTQ_SHARE = 0.5  # the share of the weights' rounding error that remains after GPTQ


@dataclass(frozen=True)
class Smoothing:
    offsets: Array | None = None  # subtracted first
    factors: Array | None = None
    mixed: bool = False  # a Hadamard rotation follows

    def applied_to(self, seen: Statistics) -> Statistics:
        if self.factors is not None:
            seen = seen.after(np.zeros_like(seen.mean) if self.offsets is None else self.offsets, self.factors)
        return mixed_statistics(seen) if self.mixed else seen


def find_smoothing(
    seen: Statistics,
    weights: Array,
    with_activations: bool,
    weight_steps: float,
    folds: bool = True,
    may_mix: bool = False,
    tie: Callable[[Array], Array] = lambda numbers: numbers,
) -> Smoothing:
    """Find the offsets, factors and rotation that give the least estimated error, where they are worth their cost.

    `weights` is [channels, outputs], and `weight_steps` the number of levels on each side of zero. `folds` says that
    the factors can be folded into the node before, and so cost no time. `tie` averages the factors or offsets of
    channels that must share one to be folded away, as in grouped-query attention.
    """
    some = weights[:, :: -(-weights.shape[1] // _MAX_COLUMNS)]
    row_energy = np.square(weights).mean(1) * some.shape[1]
    weight_share = _GPTQ_SHARE / weight_steps**2

    def error(option: Smoothing) -> float:
        factors = np.ones_like(seen.mean) if option.factors is None else option.factors
        columns = mixed(some.T * factors) if option.mixed else some.T * factors
        column_reach = np.square(np.abs(columns).max(1)).sum()
        total = float(weight_share / 12 * column_reach * (seen.variance / factors**2).sum())
        if with_activations:
            rows = (seen.rows if option.offsets is None else seen.rows - option.offsets) / factors
            energy = np.square(columns).sum(0) if option.mixed else row_energy * factors**2
            rows = mixed(rows) if option.mixed else rows
            total += activation_noise(rows, best_per_token(rows), energy)
        return total

    def allowed(factors: Array) -> Array:
        # With few samples, do not scale a small channel up: it may be large in the next input.
        return np.exp(tie(np.log(factors if seen.samples >= _ENOUGH_TO_AMPLIFY else np.maximum(factors, 1))))

    best = Smoothing()
    least, centres = error(best), (None, tie(seen.mean))
    for offsets in centres if with_activations else (None,):
        sizes = _activation_sizes(seen, offsets) if with_activations else None
        option = Smoothing(offsets, allowed(_factors(sizes, seen.variance, some, row_energy, weight_share)))
        if (its := error(option)) < least * (_WORTH_FOLDING if folds else _WORTH_A_PASS):
            best, least = option, its

    for offsets in centres if may_mix and len(weights) % BLOCK == 0 else ():
        power = seen.variance + np.square(seen.mean if offsets is None else seen.mean - offsets)
        option = Smoothing(offsets, allowed(_factors_before_rotation(power, row_energy)), mixed=True)
        if (its := error(option)) < least * (_WORTH_A_PASS if best.mixed else _WORTH_ROTATING):
            best, least = option, its
    return best


def _factors_before_rotation(power: Array, row_energy: Array) -> Array:
    """Return the factors that minimise input power times weight power, which sets the error after a rotation."""
    power, row_energy = (values + 1e-3 * np.median(values) + 1e-30 for values in (power, row_energy))
    factors = (power.astype(np.float64) / row_energy) ** 0.25
    result: Array = np.clip(factors / np.median(factors), 1 / _WIDEST_FACTOR, _WIDEST_FACTOR**2).astype(np.float32)
    return result


def _activation_sizes(seen: Statistics, offsets: Array | None) -> Array:
    """Return the quantization step that each token's channel would need by itself, to the power `_ORDER`."""
    rows, low, high = (x if offsets is None else x - offsets for x in (seen.rows, seen.low, seen.high))
    zero = best_per_token(rows).zero_point

    def powers(values: Array) -> Array:
        return _power(np.maximum(values / (255 - zero), -values / zero))

    # An outlier may be too rare to show among the sampled tokens, so add each channel's extreme at its rate.
    rare = np.maximum(powers(low), powers(high)) / seen.count
    sizes: Array = powers(rows) + rare
    return sizes


def _factors(sizes: Array | None, variance: Array, weights: Array, row_energy: Array, weight_share: float) -> Array:
    reach, factors = _power(weights), np.ones(len(weights))
    for _ in range(_ROUNDS):
        # Fixed-point iteration: some terms of the error grow with a factor and others shrink, so each round moves the
        # factor by the ratio of the two gradients.
        raised = factors**_ORDER
        columns = raised @ reach + 1e-300
        spread = variance / factors**2
        down = weight_share * spread.sum() * raised * (reach @ columns ** (2 / _ORDER - 1))
        up = weight_share * (columns ** (2 / _ORDER)).sum() * spread
        if sizes is not None:
            tokens, energy = sizes @ (1 / raised) + 1e-300, row_energy * factors**2
            down = down + (tokens ** (2 / _ORDER)).mean() * energy
            up = up + energy.sum() * (tokens ** (2 / _ORDER - 1) @ sizes) / len(tokens) / raised
        factors = factors * ((up + 1e-300) / (down + 1e-300)) ** (1 / (_ORDER + 2))
        factors = np.clip(factors / np.median(factors), 1 / _WIDEST_FACTOR, _WIDEST_FACTOR**2)
    return factors.astype(np.float32)


def _power(values: Array) -> Array:
    result: Array = np.square(np.square(np.square(values.astype(np.float64))))
    return result


def rebalance(build: Builder, linears: Sequence[Linear], smoothing: Smoothing) -> None:
    """Apply `smoothing` to the shared input of `linears`, folded into the norm or weight before it where possible.

    The graph's outputs do not change.
    """
    offsets, factors = smoothing.offsets, smoothing.factors
    if factors is None:
        return
    x = linears[0].input
    skip = _skip_connection(x, linears)
    # Route the layers, and any skip connection, through one temporary node that is replaced at the end.
    gate = build.op("Identity", x)
    for linear in linears:
        linear.node.replace_input_with(0, gate)
        if offsets is not None:
            _add_to_bias(build, linear, offsets @ weight_of(linear.weight).numpy())
        linear.weight.const_value = Scaled(weight_of(linear.weight), factors, axis=0)
    if skip is not None:  # x == smoothed * factors + offsets; the offsets go into the other branch's bias
        add, branch = skip
        add.replace_input_with(add.inputs.index(x), build.op("Mul", gate, factors))
        if offsets is not None:
            _add_to_bias(build, branch, offsets)

    shifted = offsets is None or absorb_offsets(build, x, -offsets)
    scaled = absorb(build, x, 1 / factors)
    result = x if scaled else build.op("Mul", x, 1 / factors)
    if not shifted and offsets is not None:
        result = build.op("Sub", result, offsets / factors)
    result.dtype = ir.DataType.FLOAT
    replace(gate, result)
    build.graph.remove(gate.producer() or (), safe=True)


def _skip_connection(x: ir.Value, linears: Sequence[Linear]) -> tuple[ir.Node, Linear] | None:
    """If a LayerNorm's output `x` feeds only `linears` and a residual Add, return the Add and its other branch."""
    norm = made_by(x, "LayerNormalization")
    others = [node for node in x.consumers() if all(node is not linear.node for linear in linears)]
    if norm is None or constant(optional(norm, 2)) is None or x.is_graph_output() or list(map(kind, others)) != ["Add"]:
        return None
    branch = linear_behind(other_operand(others[0], x))
    if branch is None or not has_one_use(branch.output) or branch.input is x:
        return None
    return others[0], branch


def _add_to_bias(build: Builder, linear: Linear, amounts: Array) -> None:
    name = linear.bias.name if linear.bias else f"{linear.weight.name}.bias"
    values = linear.bias_values
    bias = build.weight(name or "", (amounts if values is None else values + amounts).astype(np.float32))
    add = linear.output.producer()
    if linear.bias is not None and add is not None:
        add.replace_input_with(add.inputs.index(linear.bias), bias)
        return
    biased = build.op("Add", None, bias)
    biased.dtype = ir.DataType.FLOAT
    insert_after(linear.output, biased)
