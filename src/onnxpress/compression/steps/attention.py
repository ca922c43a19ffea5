"""The step that gives long sequences int8 attention."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

from onnxpress.compression.attention import FEWEST_TOKENS, Scales, calibrate_attention, with_integer_attention
from onnxpress.compression.steps.step import Shortcut, Step, quantizes
from onnxpress.compression.tuner import Candidate
from onnxpress.errors import OnnxpressError
from onnxpress.quantization.plan import Choice
from onnxpress.quantization.schemes import quantizes_activations
from onnxpress.targets import CPU

_MOST_LOSS_DB = 4.0  # against attention in float, even where the budget would allow more
_RANKING_SAMPLES = 3
_SHARES = (3 / 4, 1 / 2, 1 / 4)  # of the layers, the least sensitive first


class IntegerAttention(Step):
    """Compute attention's two matmuls in int8, in as many layers as lose little."""

    key = "integer_attention"

    def apply(self, candidate: Candidate, choice: Sequence[int]) -> Candidate:
        scales = self._calibrated(candidate)
        if set(choice) - set(scales):
            raise OnnxpressError("The plan has int8 attention in a layer that cannot take it. Build without --plan.")
        return self._with(candidate, scales, choice)

    def choose(self, candidate: Candidate) -> Candidate:
        return candidate

    def shortcuts(self, candidate: Candidate) -> Iterator[Shortcut]:
        tuner, settings = self.tuner, self.goal.settings
        suits = settings.target is CPU and quantizes_activations(settings) and quantizes(candidate)
        if not suits or tuner.tokens_a_sample(candidate) < FEWEST_TOKENS or not (scales := self._calibrated(candidate)):
            return
        candidate, in_float = tuner.scored(candidate, self.goal, "Measuring the plan")
        if not in_float.meets_budget:
            return
        for numbers in self._options(candidate, scales):
            faster, score = tuner.scored(self._with(candidate, scales, numbers), self.goal, "Trying int8 attention")
            if score.meets_budget and score.loss_db(in_float) <= _MOST_LOSS_DB:
                note = f"{len(numbers)} of {len(scales)} attention layers with long inputs are in int8."
                yield Shortcut(faster.noting(note), self.goal)
                return

    def _calibrated(self, candidate: Candidate) -> Scales:
        return calibrate_attention(candidate.model.graph, self.tuner.bench, self.tuner.feeds("Calibrating attention"))

    def _with(self, candidate: Candidate, scales: Scales, numbers: Sequence[int]) -> Candidate:
        graph = with_integer_attention(candidate.model.graph, scales, numbers)
        return candidate.after(self.key, sorted(numbers), dataclasses.replace(candidate.model, graph=graph))

    def _options(self, candidate: Candidate, scales: Scales) -> Iterator[list[int]]:
        """All the layers; if that loses too much, each is measured alone among float weights, and the worst go."""
        yield list(scales)
        validation, in_float = self.tuner.validation, dict.fromkeys(candidate.model.plan, Choice(None))
        few, alone = validation.every(-(-len(validation.samples) // _RANKING_SAMPLES)), {}
        for index, number in enumerate(scales):
            self.tuner.progress("Ranking attention layers by sensitivity", index / len(scales))
            run = self.tuner.open(self._with(candidate, scales, [number]).model, in_float, self.goal)
            alone[number] = few.db(few.answers(run))
        ranked = sorted(scales, key=lambda number: -alone[number])
        yield from (ranked[:count] for count in dict.fromkeys(int(len(ranked) * share) for share in _SHARES) if count)
