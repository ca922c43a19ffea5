"""The steps that quantize convolutional networks."""

from __future__ import annotations

from collections.abc import Sequence

from onnxpress.compression.convolutions import calibrate_convolutions, is_mostly_convolutions
from onnxpress.compression.darkness import layers_for_the_dark
from onnxpress.compression.steps.fallback import with_fallback
from onnxpress.compression.steps.step import Step
from onnxpress.compression.tuner import Candidate
from onnxpress.quantization.qdq import STATIC

_IN_FLOAT = "The convolutions are not calibrated and compute in float, so they are smaller but no faster."


class IntegerConvolutions(Step):
    """In a network that is mostly convolutions, give the values between them static ranges."""

    key = "static"

    def apply(self, candidate: Candidate, choice: bool) -> Candidate:
        tuner = self.tuner
        if not tuner.calibration:
            return candidate.noting(
                f"{_IN_FLOAT} Give eight or more real inputs with --data, and leave calibration on."
            )
        model = calibrate_convolutions(candidate.model, self.goal.settings, tuner.bench, tuner.feeds, tuner.progress)
        if model is None:
            return candidate.noting(
                f"{_IN_FLOAT} The samples lead to empty or infinite values in the model. Check --data."
            )
        count = sum(choice.scheme == STATIC for choice in model.plan.values())
        note = f"{count} convolutions were calibrated for integers, on {len(tuner.calibration)} samples."
        return candidate.after(self.key, True, model).noting(note, *model.notes)

    def choose(self, candidate: Candidate) -> Candidate:
        validation = self.tuner.validation
        feed = next(validation.processor.batches(validation.samples[:1])).feed
        suits = is_mostly_convolutions(candidate.uncalibrated, self.goal.settings, self.tuner.bench, feed)
        return self.apply(candidate, True) if suits else candidate


class FloatStem(Step):
    """Keep the first convolutions in float, if dark photographs lose their detail there."""

    key = "float_stem"

    def apply(self, candidate: Candidate, choice: Sequence[str]) -> Candidate:
        return candidate.after(self.key, choice, with_fallback(candidate.model, dict.fromkeys(choice)))

    def choose(self, candidate: Candidate) -> Candidate:
        if IntegerConvolutions.key not in candidate.recipe:
            return candidate
        tuner, model = self.tuner, candidate.model
        tuner.progress("Measuring the integer convolutions", None)
        names, gain = layers_for_the_dark(
            model,
            tuner.validation,
            lambda plan: tuner.open(model, plan, self.goal),
            lambda plan: tuner.fits(model, plan, self.goal),
        )
        note = f"The first {len(names)} of them stay in float, which gains {gain:.1f} dB on dark photographs."
        return self.apply(candidate, names).noting(note) if names else candidate
