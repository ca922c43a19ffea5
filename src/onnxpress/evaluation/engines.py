"""Check that the fused engine matches ONNX Runtime on the same file, at unusual shapes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxpress.evaluation.checks import Trial
from onnxpress.results import Check
from onnxpress.runtime.padding import at_real_tokens
from onnxpress.runtime.tensors import Array, Runner, Tensors, sqnr

# Two engines round activations differently, so they lie about 3 dB further apart than either from the original.
_LEEWAY_DB, _ENOUGH_DB = 10.0, 30.0
_TELLING_NUMBERS = 64  # fewer output values may all be near zero by chance, so such trials are pooled


def against_the_file(trials: Sequence[Trial], fused: Runner, file: Runner) -> list[Check]:
    groups: dict[str, list[tuple[Array, ...]]] = {}
    for trial in trials:
        if trial.expected is None:
            continue
        outputs = (trial.expected, file(trial.feed), fused(trial.feed))
        numbers = tuple(_numbers(own, [name for name in outputs[1] if name in outputs[0]], trial) for own in outputs)
        groups.setdefault(trial.name if numbers[0].size >= _TELLING_NUMBERS else "odd shapes", []).append(numbers)
    checks = []
    for name, group in groups.items():
        original, stock, ours = zip(*group, strict=True)
        db, least = sqnr(stock, ours), min(sqnr(original, stock) - _LEEWAY_DB, _ENOUGH_DB)
        note = "" if db >= least else f"it needs {least:.0f} dB"
        checks.append(Check(f"against ONNX Runtime: {name}", db >= least, db, note))
    return checks


def _numbers(outputs: Tensors, names: Sequence[str], trial: Trial) -> Array:
    real = [at_real_tokens(np.asarray(outputs[name]), trial.marks or trial.feed, trial.paddings) for name in names]
    return np.concatenate([np.zeros(0), *(array for array in real if array.dtype.kind == "f")], axis=None)
