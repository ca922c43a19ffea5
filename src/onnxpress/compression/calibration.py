"""Calibrate each linear layer on samples: smooth its input, round its weights by GPTQ, and correct its bias."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxpress.compression.gptq import round_weights
from onnxpress.compression.hadamard import MIXER, mix
from onnxpress.compression.noise import activation_noise, best_fixed, best_per_token
from onnxpress.compression.smoothing import Smoothing, find_smoothing, rebalance
from onnxpress.compression.statistics import Accumulator, Statistics
from onnxpress.compression.workbench import Workbench
from onnxpress.graph.edit import ATTENTION, GELU, RMS_NORM, Builder, made_by, sort_and_prune, weight_of
from onnxpress.graph.layers import Linear, linear_at, own_linear_at
from onnxpress.progress import Progress
from onnxpress.quantization.activations import usual_activations
from onnxpress.quantization.blocks import BlockFormat
from onnxpress.quantization.plan import Activations, Choice, Format, Plan, plain_plan
from onnxpress.quantization.schemes import find_scheme
from onnxpress.quantization.settings import Settings
from onnxpress.quantization.sites import Role, find_weights
from onnxpress.rewrites.scales import foldable
from onnxpress.runtime.tensors import Array, Tensors

_COVARIANCE_BYTES = 3 << 29  # for all matmuls together; the widest inputs get no covariance, and so no GPTQ
_TYPICAL_STEPS = 0.8  # the AVX2 limit on pairs of weights leaves this share of the 127 steps
# Only the outputs of these operators may get a static activation scale. Elsewhere a rare token can be a hundred times
# larger than any in the samples.
_NORMS = ("LayerNormalization", RMS_NORM)
_BOUNDED = (*_NORMS, ATTENTION)

Observed = dict[str, Statistics]  # statistics of each linear layer's input, keyed by the name of its weight


@dataclass(frozen=True)
class StaticScale:
    activations: Activations
    loss_db: float  # the SQNR that this layer's output loses against per-token scales
    saving: int  # the time saved, as the number of values per token that need no extra pass
    follows_a_norm: bool


@dataclass(frozen=True, eq=False)
class Calibrated:
    graph: ir.Model  # in float, after smoothing
    plan: Plan
    layer_db: dict[str, float]  # the SQNR of each layer's own output
    static_scales: dict[str, StaticScale]
    notes: tuple[str, ...] = ()  # messages about the layers that were not fully calibrated


@dataclass(frozen=True)
class _Input:
    smoothing: Smoothing
    has_floor: bool
    is_bounded: bool
    follows_a_norm: bool


def widest_with_covariance(widths: Sequence[int]) -> int:
    """Return the widest input that may keep its covariance, so that all covariances fit in `_COVARIANCE_BYTES`."""
    return max((w for w in set(widths) if sum(4 * v * v for v in widths if v <= w) <= _COVARIANCE_BYTES), default=0)


def observe(graph: ir.Model, bench: Workbench, feeds: Iterable[Tensors]) -> Observed:
    """Run the samples, and collect statistics of each linear layer's input."""
    groups = _groups(graph)
    widths = [weight_of(group[0].weight).height for group in groups]
    widest = widest_with_covariance(widths)
    accumulators = [Accumulator(width, with_covariance=width <= widest) for width in widths]
    for values in bench.watch(graph, [group[0].input.name or "" for group in groups], feeds) if groups else ():
        for accumulator, value in zip(accumulators, values, strict=True):
            accumulator.add(value)
    results = zip(groups, (accumulator.result() for accumulator in accumulators), strict=True)
    return {linear.weight.name or "": seen for group, seen in results if seen for linear in group}


def calibrate(
    original: ir.Model, observed: Observed, settings: Settings, progress: Progress, may_mix: bool = False
) -> Calibrated:
    """Return a calibrated copy of `original`, with its quantization plan. `may_mix` allows Hadamard rotation."""
    graph = original.clone()
    weights = {weight.name: weight for weight in find_weights(graph)}
    plan = plain_plan(list(weights.values()), settings)
    assert settings.precision.scheme is not None
    scheme, build = find_scheme(settings.precision.scheme), Builder(graph)
    integer = scheme.quantizes_activations
    groups = [
        names
        for group in _groups(graph)
        if (names := [n for p in group if (n := p.weight.name or "") in observed and n in plan and plan[n].scheme])
    ]
    formats = {name: scheme.format(weights[name], settings) for names in groups for name in names}

    inputs: list[_Input] = []
    # Smooth every layer before rounding any, since one layer's factors may be folded into another's weights.
    for index, names in enumerate(groups):
        progress("Smoothing activations", index / len(groups))
        joint = np.concatenate([weights[name].tensor.read() for name in names], axis=1)
        linears = [linear for name in names if (linear := linear_at(weights[name].sites[0].node))]
        x, steps = linears[0].input, _steps(formats[names[0]])
        tie = functools.partial(foldable, x)
        smoothing = find_smoothing(observed[names[0]], joint, integer, steps, not made_by(x, GELU), may_mix, tie)
        has_floor, is_bounded = usual_activations(x).lowest is not None, bool(made_by(x, *_BOUNDED))
        is_plain = not smoothing.mixed
        inputs.append(_Input(smoothing, has_floor and is_plain, is_bounded and is_plain, bool(made_by(x, *_NORMS))))
        rebalance(build, linears, smoothing)
        if smoothing.mixed:
            mix(build, linears)
            plan[MIXER] = Choice(None, "it is the Hadamard rotation, which makes activations quantize better")
    sort_and_prune(graph)

    left = [n for n, weight in weights.items() if weight.has(Role.MATMUL) and plan[n].scheme and n not in formats]
    result = Calibrated(graph, plan, {}, {}, _notes(left, [n for n in formats if observed[n].covariance is None]))
    for index, (names, its_input) in enumerate(zip(groups, inputs, strict=True)):
        progress("Rounding", index / len(groups))
        seen = its_input.smoothing.applied_to(observed[names[0]])
        floor = float(seen.low.min()) if its_input.has_floor else None
        per_token = best_per_token(seen.rows, floor) if integer else None
        for name in names:
            values = np.ascontiguousarray(weights[name].tensor.read())
            _round(result, name, values, formats[name], seen, per_token, its_input)
    return result


def _notes(left: Sequence[str], too_wide: Sequence[str]) -> tuple[str, ...]:
    kinds = (
        (left, "not calibrated, because their weights are shared or out of reach"),
        (too_wide, "rounded without GPTQ, because their covariance would take too much memory"),
    )
    return tuple(f"Linear layers {what}: {len(names)}, such as {names[0]}." for names, what in kinds if names)


def _groups(graph: ir.Model) -> list[list[Linear]]:
    """Return the fp32 linear layers whose weights are not shared, grouped by their input."""
    groups: dict[ir.Value, list[Linear]] = {}
    for linear in filter(None, map(own_linear_at, graph.graph)):
        groups.setdefault(linear.input, []).append(linear)
    return list(groups.values())


def _steps(format: Format) -> float:
    return format.middle if isinstance(format, BlockFormat) else 127 * (_TYPICAL_STEPS if format.bounded_pairs else 1)


def _round(
    result: Calibrated,
    name: str,
    weights: Array,
    format: Format,
    seen: Statistics,
    per_token: Activations | None,
    its_input: _Input,
) -> None:
    rounded, restored = round_weights(weights, format, seen, name)
    lost, centred = weights - restored, (seen.rows - seen.mean)[:128]
    signal, noise = (float(np.square(centred @ matrix).sum()) / len(centred) + 1e-30 for matrix in (weights, lost))
    if per_token:
        energy = np.square(weights).sum(1)
        rounding, noise = noise, noise + activation_noise(seen.rows, per_token, energy)
        if its_input.is_bounded:
            static = best_fixed(seen, energy)
            loss_db = float(10 * np.log10((rounding + activation_noise(seen.rows, static, energy)) / noise))
            result.static_scales[name] = StaticScale(static, loss_db, sum(weights.shape), its_input.follows_a_norm)
    result.layer_db[name] = float(10 * np.log10(signal / noise))
    result.plan[name] = Choice(result.plan[name].scheme, "", per_token, rounded, bias_shift=seen.mean @ lost)
