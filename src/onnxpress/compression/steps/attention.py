"""The step that computes attention's two matmuls in int8, for long sequences."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

from onnxpress.compression.attention import FEWEST_TOKENS, Scales, calibrate_attention, marked_as_integer
from onnxpress.compression.tuner import Candidate, Tuner
from onnxpress.errors import OnnxpressError
from onnxpress.quantization.plan import Choice
from onnxpress.quantization.schemes import quantizes_activations
from onnxpress.targets import CPU

INTEGER = "integer_attention"
_MOST_LOSS_DB = 4.0  # against attention in float, even where the budget would allow more
_RANKING_SAMPLES = 3
_SHARES = (3 / 4, 1 / 2, 1 / 4)  # the shares of the layers to try in int8, taking the least sensitive


def apply_integers(tuner: Tuner, candidate: Candidate, layers: Sequence[int]) -> Candidate:
    scales = _scales(tuner, candidate)
    if set(layers) - set(scales):
        raise OnnxpressError("The plan has int8 attention in a layer that cannot take it. Build without --plan.")
    return _with_layers(candidate, scales, layers)


def with_integer_attention(tuner: Tuner, candidate: Candidate) -> Candidate | None:
    """Return `candidate` with int8 attention in as many layers as lose little SQNR, or None if none qualifies."""
    suits = tuner.goal.settings.target is CPU and quantizes_activations(tuner.goal.settings)
    if not suits or tuner.tokens_a_sample(candidate) < FEWEST_TOKENS or not (scales := _scales(tuner, candidate)):
        return None
    in_float = tuner.score(candidate)
    for layers in _options(tuner, candidate, scales):
        faster = _with_layers(candidate, scales, layers)
        score = tuner.score(faster, "Trying int8 attention")
        if score.meets_budget and score.loss_db(in_float) <= _MOST_LOSS_DB:
            return faster.noting(f"{len(layers)} of {len(scales)} attention layers with long inputs are in int8.")
    return None


def _scales(tuner: Tuner, candidate: Candidate) -> Scales:
    return calibrate_attention(candidate.model.graph, tuner.bench, tuner.feeds("Calibrating attention"))


def _with_layers(candidate: Candidate, scales: Scales, layers: Sequence[int]) -> Candidate:
    graph = marked_as_integer(candidate.model.graph, scales, layers)
    return candidate.after(INTEGER, sorted(layers), dataclasses.replace(candidate.model, graph=graph))


def _options(tuner: Tuner, candidate: Candidate, scales: Scales) -> Iterator[list[int]]:
    """Yield sets of attention layers to try in int8: all of them, then ever fewer, without the most sensitive."""
    yield list(scales)
    few, in_float, alone = tuner.few(_RANKING_SAMPLES), dict.fromkeys(candidate.model.plan, Choice(None)), {}
    for index, layer in enumerate(scales):
        tuner.progress("Ranking attention layers by sensitivity", index / len(scales))
        alone[layer] = tuner.sqnr(few, _with_layers(candidate, scales, [layer]).model, in_float)
    ranked = sorted(scales, key=lambda layer: -alone[layer])
    yield from (ranked[:count] for count in dict.fromkeys(int(len(ranked) * share) for share in _SHARES) if count)
