"""The order in which tuning tries its candidates, and the replay of the choices that a plan has saved."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from onnxpress.compression.calibration import Calibrated
from onnxpress.compression.steps import attention, convolutions, fallback, linear_layers
from onnxpress.compression.tuner import Candidate, Recipe, Tuner
from onnxpress.errors import OnnxpressError
from onnxpress.quantization.plan import plain_plan
from onnxpress.quantization.sites import find_weights
from onnxpress.results import Check, Pruning

# Each step's function, under the key that a saved plan uses for it, in the order of replay.
_APPLY: dict[str, Callable[[Tuner, Candidate, Any], Candidate]] = {
    linear_layers.CALIBRATED: linear_layers.apply_calibration,
    convolutions.INTEGER: convolutions.apply_integers,
    convolutions.FLOAT_STEM: convolutions.apply_float_stem,
    attention.INTEGER: attention.apply_integers,
    linear_layers.STATIC_SCALES: linear_layers.apply_static_scales,
    linear_layers.ROTATED: linear_layers.apply_rotation,
    fallback.RAISED: fallback.apply_fallback,
}


@dataclass(frozen=True)
class Proposal:
    """A candidate that is ready to be written and tested, with what pruning has to add to its report."""

    candidate: Candidate
    pruning: Pruning | None = None
    checks: tuple[Check, ...] = ()


def candidates(tuner: Tuner) -> Iterator[Candidate]:
    """Yield candidates that should meet the budget, from the fastest to the most accurate, until the caller stops."""
    candidate = linear_layers.calibrated_if_better(tuner, _plain(tuner))
    candidate = convolutions.in_integers_if_suited(tuner, candidate)
    candidate = convolutions.with_float_stem_if_needed(tuner, candidate)
    if not candidate.quantizes:
        yield candidate
        return

    if tuner.score(candidate).meets_budget:
        if faster := attention.with_integer_attention(tuner, candidate):
            yield linear_layers.with_static_scales(tuner, faster) or faster
        if faster := linear_layers.with_static_scales(tuner, candidate):
            yield faster
        yield candidate

    if rotated := linear_layers.with_rotation(tuner, candidate):
        candidate = rotated
        if tuner.score(candidate).meets_budget:
            yield candidate

    yield from fallback.with_layers_raised(tuner, candidate)


def replay(tuner: Tuner, recipe: Recipe) -> Candidate:
    if unknown := {key for key, choice in recipe.items() if choice} - set(_APPLY):
        raise OnnxpressError(f"The plan has the step {min(unknown)}, which this onnxpress lacks. Upgrade it.")
    candidate = _plain(tuner)
    for key, apply in _APPLY.items():
        if choice := recipe.get(key):
            candidate = apply(tuner, candidate, choice)
    return candidate


def reads_samples(recipe: Recipe) -> bool:
    """Return whether replaying `recipe` depends on the samples. Every step except precision fallback does."""
    return any(choice for key, choice in recipe.items() if key != fallback.RAISED)


def _plain(tuner: Tuner) -> Candidate:
    return Candidate(Calibrated(tuner.graph, plain_plan(find_weights(tuner.graph), tuner.goal.settings), {}, {}))
