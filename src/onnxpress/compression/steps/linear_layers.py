"""The steps that calibrate linear layers."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from onnxpress.compression.calibration import Calibrated, calibrate, with_static_scales
from onnxpress.compression.hadamard import MIXER
from onnxpress.compression.steps.convolutions import IntegerConvolutions
from onnxpress.compression.steps.step import Proposals, Step, quantizes, refuse_unknown
from onnxpress.compression.tuner import Candidate
from onnxpress.quantization.qdq import STATIC
from onnxpress.quantization.schemes import quantizes_activations

# Static scales are tried on the layers that lose at most this much, and kept if the whole model loses little.
_STATIC_LAYER_LOSSES_DB = (6.0, 4.5, 3.0)
_STATIC_MODEL_LOSS_DB = 2.0
_AMPLE_DB = 42.0  # or if it stays above this, which is an error of under 1%
_FEWEST_UNSEEN, _MANY_TOKENS = 16, 160  # half as many samples will do if each has many tokens, as an image has


class Calibration(Step):
    """Smooth each linear layer's input, round its weights by GPTQ, and correct its bias."""

    key = "calibrated"

    def apply(self, candidate: Candidate, choice: bool) -> Candidate:
        graph = candidate.uncalibrated
        return candidate.after(
            self.key, True, calibrate(graph, self.tuner.observed(graph), self.goal.settings, self.tuner.progress)
        )

    def choose(self, candidate: Candidate) -> Candidate:
        if not (quantizes(candidate) and self.tuner.calibration and self.tuner.observed(candidate.uncalibrated)):
            return candidate
        plain, before = self.tuner.scored(candidate, self.goal, "Measuring the plain plan")
        calibrated, after = self.tuner.scored(self.apply(plain, True), self.goal, "Measuring the calibrated plan")
        # Pruning's far larger error hides the gain, and static scales would be lost along with calibration.
        if self.goal.least_db is not None and after.meets_budget:
            return calibrated.noting(*calibrated.model.notes)
        if (gain := after.sqnr - before.sqnr) <= 0:
            return plain.noting("Calibration gained nothing on the validation samples, so it is not used.")
        return calibrated.noting(
            f"Calibration gained {gain:.1f} dB on the validation samples.", *calibrated.model.notes
        )


class StaticScales(Step):
    """One activation scale for all tokens is faster than one for each. It is used where it loses little."""

    key = "fixed_scales"

    def apply(self, candidate: Candidate, choice: Sequence[str]) -> Candidate:
        model = candidate.model
        refuse_unknown(choice, model.static_scales)
        return candidate.after(self.key, choice, dataclasses.replace(model, plan=with_static_scales(model, choice)))

    def propose(self, candidate: Candidate) -> Proposals:
        if not quantizes(candidate):
            return candidate
        candidate, per_token = self.tuner.scored(candidate, self.goal, "Measuring the plan")
        if not per_token.meets_budget:
            return candidate
        for names in self._options(candidate.model, self.tuner.tokens_a_sample(candidate)):
            static, score = self.tuner.scored(
                self.apply(candidate, names), self.goal, "Trying static activation scales"
            )
            if score.meets_budget and (
                score.loss_db(per_token) <= _STATIC_MODEL_LOSS_DB or score.worst_db >= _AMPLE_DB
            ):
                layers = sum(candidate.model.plan[name].scheme != STATIC for name in candidate.model.layer_db)
                yield static.noting(f"{len(names)} of {layers} linear layers have a static activation scale.")
                break
        yield candidate
        return candidate

    def _options(self, model: Calibrated, tokens: float) -> list[tuple[str, ...]]:
        """The fastest first. None without enough samples that calibration did not see, to show them safe."""
        tuner, scales = self.tuner, model.static_scales
        samples = (*tuner.validation.samples, *tuner.out_of_domain.samples) if tuner.out_of_domain else ()
        unseen = len({sample.id for sample in samples} - {sample.id for sample in tuner.calibration})
        if unseen < _FEWEST_UNSEEN / (2 if tokens >= _MANY_TOKENS else 1):
            return []
        # A norm gives all inputs one size. Attention's result can be far smaller for an unusual input.
        options = dict.fromkeys(
            tuple(name for name, scale in scales.items() if scale.loss_db <= most and (scale.follows_a_norm or is_any))
            for is_any in (True, False)
            for most in _STATIC_LAYER_LOSSES_DB
        )
        return sorted(filter(None, options), key=lambda names: -sum(scales[name].saving for name in names))


class HadamardRotation(Step):
    """Calibrate again, rotating the inputs whose outliers move from token to token. It costs a little speed."""

    key = "mixed"

    def apply(self, candidate: Candidate, choice: bool) -> Candidate:
        graph, tuner = candidate.uncalibrated, self.tuner
        return candidate.after(
            self.key, True, calibrate(graph, tuner.observed(graph), self.goal.settings, tuner.progress, True)
        )

    def propose(self, candidate: Candidate) -> Proposals:
        tuner, is_int8 = self.tuner, quantizes_activations(self.goal.settings) and quantizes(candidate)
        may_gain = is_int8 and IntegerConvolutions.key not in candidate.recipe and tuner.calibration
        if not may_gain or not tuner.observed(candidate.uncalibrated):
            return candidate
        if MIXER not in (rotated := self.apply(candidate, True)).model.plan:
            return candidate
        candidate, before = tuner.scored(candidate, self.goal, "Measuring the plan")
        rotated, after = tuner.scored(rotated, self.goal, "Measuring the plan with rotated channels")
        if after.sqnr <= before.sqnr:
            return candidate
        rotated = rotated.noting(
            f"Hadamard rotation gained {after.sqnr - before.sqnr:.1f} dB more, for a little speed."
        )
        yield from [rotated] * after.meets_budget
        return rotated
