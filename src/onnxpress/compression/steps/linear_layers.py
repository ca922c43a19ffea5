"""The steps that calibrate linear layers."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from onnxpress.compression.calibration import calibrate
from onnxpress.compression.hadamard import MIXER
from onnxpress.compression.steps import convolutions
from onnxpress.compression.tuner import Candidate, Tuner, refuse_unknown
from onnxpress.quantization.qdq import STATIC
from onnxpress.quantization.schemes import quantizes_activations

CALIBRATED, STATIC_SCALES, ROTATED = "calibrated", "fixed_scales", "mixed"
# Static scales are tried on the layers that lose at most this much, and kept if the whole model loses little.
_STATIC_LAYER_LOSSES_DB = (6.0, 4.5, 3.0)
_STATIC_MODEL_LOSS_DB = 2.0
_AMPLE_DB = 42.0  # they are also kept if the model's SQNR stays above this, which is an error of under 1%
_FEWEST_UNSEEN, _MANY_TOKENS = 16, 160  # half as many samples will do if each has many tokens, as an image has


def apply_calibration(tuner: Tuner, candidate: Candidate, choice: bool = True) -> Candidate:
    """Smooth each linear layer's input, round its weights by GPTQ, and correct its bias."""
    model = calibrate(tuner.graph, tuner.observed(), tuner.goal.settings, tuner.progress)
    return candidate.after(CALIBRATED, True, model)


def calibrated_if_better(tuner: Tuner, candidate: Candidate) -> Candidate:
    if not (candidate.quantizes and tuner.calibration and tuner.observed()):
        return candidate
    before = tuner.score(candidate, "Measuring the plain plan")
    calibrated = apply_calibration(tuner, candidate)
    after = tuner.score(calibrated, "Measuring the calibrated plan")
    # Pruning's far larger error hides the gain, and static scales would be lost along with calibration.
    if tuner.least_db is not None and after.meets_budget:
        return calibrated.noting(*calibrated.model.notes)
    if (gain := after.sqnr - before.sqnr) <= 0:
        return candidate.noting("Calibration gained nothing on the validation samples, so it is not used.")
    return calibrated.noting(f"Calibration gained {gain:.1f} dB on the validation samples.", *calibrated.model.notes)


def apply_static_scales(tuner: Tuner, candidate: Candidate, names: Sequence[str]) -> Candidate:
    model = candidate.model
    refuse_unknown(names, model.static_scales)
    static = {
        name: dataclasses.replace(model.plan[name], activations=model.static_scales[name].activations) for name in names
    }
    return candidate.after(STATIC_SCALES, names, dataclasses.replace(model, plan=model.plan | static))


def with_static_scales(tuner: Tuner, candidate: Candidate) -> Candidate | None:
    """Return `candidate` with static activation scales, which beat per-token ones in speed, or None if too lossy."""
    per_token = tuner.score(candidate)
    for names in _static_options(tuner, candidate):
        static = apply_static_scales(tuner, candidate, names)
        score = tuner.score(static, "Trying static activation scales")
        if score.meets_budget and (score.loss_db(per_token) <= _STATIC_MODEL_LOSS_DB or score.worst_db >= _AMPLE_DB):
            layers = sum(candidate.model.plan[name].scheme != STATIC for name in candidate.model.layer_db)
            return static.noting(f"{len(names)} of {layers} linear layers have a static activation scale.")
    return None


def _static_options(tuner: Tuner, candidate: Candidate) -> list[tuple[str, ...]]:
    """Return sets of layers to give static scales, the fastest first, or [] if too few held-out samples check them."""
    scales = candidate.model.static_scales
    samples = (*tuner.validation.samples, *tuner.out_of_domain.samples) if tuner.out_of_domain else ()
    unseen = len({sample.id for sample in samples} - {sample.id for sample in tuner.calibration})
    if unseen < _FEWEST_UNSEEN / (2 if tuner.tokens_a_sample(candidate) >= _MANY_TOKENS else 1):
        return []
    # A norm's output has a steady magnitude, whereas attention's can be far smaller for an unusual input.
    options = dict.fromkeys(
        tuple(name for name, scale in scales.items() if scale.loss_db <= most and (scale.follows_a_norm or is_any))
        for is_any in (True, False)
        for most in _STATIC_LAYER_LOSSES_DB
    )
    return sorted(filter(None, options), key=lambda names: -sum(scales[name].saving for name in names))


def apply_rotation(tuner: Tuner, candidate: Candidate, choice: bool = True) -> Candidate:
    """Calibrate again, with a Hadamard rotation of the inputs whose outliers move from token to token."""
    model = calibrate(tuner.graph, tuner.observed(), tuner.goal.settings, tuner.progress, may_mix=True)
    return candidate.after(ROTATED, True, model)


def with_rotation(tuner: Tuner, candidate: Candidate) -> Candidate | None:
    """Return `candidate` with Hadamard rotation if that raises the SQNR, or else None, since it costs some speed."""
    may_gain = quantizes_activations(tuner.goal.settings) and convolutions.INTEGER not in candidate.recipe
    if not (may_gain and tuner.calibration and tuner.observed()):
        return None
    if MIXER not in (rotated := apply_rotation(tuner, candidate)).model.plan:
        return None
    before = tuner.score(candidate)
    gain = tuner.score(rotated, "Measuring the plan with rotated channels").sqnr - before.sqnr
    return rotated.noting(f"Hadamard rotation gained {gain:.1f} dB more, for a little speed.") if gain > 0 else None
