"""The steps that quantize convolutional networks."""

from __future__ import annotations

from collections.abc import Sequence

from onnxpress.compression.convolutions import calibrate_convolutions, is_mostly_convolutions
from onnxpress.compression.darkness import layers_for_the_dark
from onnxpress.compression.steps.fallback import with_fallback
from onnxpress.compression.tuner import Candidate, Tuner
from onnxpress.quantization.qdq import STATIC

INTEGER, FLOAT_STEM = "static", "float_stem"
_IN_FLOAT = "The convolutions are not calibrated and compute in float, so they are smaller but no faster."


def apply_integers(tuner: Tuner, candidate: Candidate, choice: bool = True) -> Candidate:
    """Give the values between the convolutions static ranges, so that the convolutions compute in integers."""
    if not tuner.calibration:
        return candidate.noting(f"{_IN_FLOAT} Give eight or more real inputs with --data, and leave calibration on.")
    model = calibrate_convolutions(candidate.model, tuner.goal.settings, tuner.bench, tuner.feeds, tuner.progress)
    if model is None:
        return candidate.noting(f"{_IN_FLOAT} The samples lead to empty or infinite values in the model. Check --data.")
    count = sum(choice.scheme == STATIC for choice in model.plan.values())
    note = f"{count} convolutions were calibrated for integers, on {len(tuner.calibration)} samples."
    return candidate.after(INTEGER, True, model).noting(note, *model.notes)


def in_integers_if_suited(tuner: Tuner, candidate: Candidate) -> Candidate:
    feed = next(tuner.validation.processor.batches(tuner.validation.samples[:1])).feed
    suits = is_mostly_convolutions(tuner.graph, tuner.goal.settings, tuner.bench, feed)
    return apply_integers(tuner, candidate) if suits else candidate


def apply_float_stem(tuner: Tuner, candidate: Candidate, names: Sequence[str]) -> Candidate:
    return candidate.after(FLOAT_STEM, names, with_fallback(candidate.model, dict.fromkeys(names)))


def with_float_stem_if_needed(tuner: Tuner, candidate: Candidate) -> Candidate:
    """Keep the first convolutions in float, if dark photographs lose their detail there."""
    if INTEGER not in candidate.recipe:
        return candidate
    tuner.progress("Measuring the integer convolutions", None)
    names, gain = layers_for_the_dark(tuner, candidate.model)
    note = f"The first {len(names)} of them stay in float, which gains {gain:.1f} dB on dark photographs."
    return apply_float_stem(tuner, candidate, names).noting(note) if names else candidate
