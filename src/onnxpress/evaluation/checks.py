"""Compare two models' outputs on the same inputs."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxpress.errors import OnnxpressError
from onnxpress.results import EXACT_DB, Check
from onnxpress.runtime.padding import Paddings, at_real_tokens
from onnxpress.runtime.providers import UnloadableError
from onnxpress.runtime.tensors import Array, Runner, Tensors, sqnr

CLOSE_DB = 70.0  # reordered fp32 sums stay above 90 dB; a wrong rewrite falls below 50
_CLOSE_IN_HALF_DB = 40.0
# Real inputs have outliers and scales that random ones lack, and those are what quantizing gets wrong.
ONLY_RANDOM_INPUTS = Check("on real inputs", None, note="random inputs cannot vouch for a lossy file; give --data")


@dataclass(frozen=True)
class Trial:
    """A test input and the original model's outputs. If those are missing, `expected` is None and `reason` says why."""

    name: str
    feed: Tensors
    expected: Tensors | None
    reason: str = ""
    paddings: Paddings | None = None
    suspect: str = ""  # the tracing assumption to name if the trial fails
    least_db: float = CLOSE_DB
    marks: Tensors | None = None  # the inputs to read padding from, if not `feed`
    is_long: bool = False  # it reaches positions far beyond those of the other trials


def make_trial(
    name: str, feed: Tensors, original: Runner, paddings: Paddings | None = None, suspect: str = ""
) -> Trial:
    try:
        return Trial(name, feed, original(feed), paddings=paddings, suspect=suspect)
    except OnnxpressError as error:
        return Trial(name, feed, None, f"the original does not take it: {error}")


def check_file(trials: Sequence[Trial], open_file: Callable[[], Runner]) -> list[Check]:
    try:
        run = open_file()
    except UnloadableError as error:
        return [Check("loading", False, note=str(error))]
    return [run_trial(trial, run, CLOSE_DB) for trial in trials]


def only_outputs(run: Runner, names: Collection[str]) -> Runner:
    return lambda feed: {name: array for name, array in run(feed).items() if name in names}


def run_trial(trial: Trial, run: Runner, least_db: float) -> Check:
    if trial.expected is None:
        return Check(trial.name, None, note=trial.reason)
    suspect = f"; {trial.suspect}" if trial.suspect else ""
    try:
        actual = run(trial.feed)
    except OnnxpressError as error:
        return Check(trial.name, False, note=f"{error}{suspect}")
    expected = trial.expected
    by_output = {
        name: output_db(expected[name], array, trial.marks or trial.feed, trial.paddings)
        for name, array in actual.items()
        if name in expected
    }
    if not by_output:
        return Check(trial.name, False, note="the two have no output of the same name")
    worst = min(by_output, key=by_output.__getitem__)
    if any(getattr(array, "dtype", None) == np.float16 for array in expected.values()):
        least_db = min(least_db, _CLOSE_IN_HALF_DB)
    passed = by_output[worst] >= min(least_db, trial.least_db)
    return Check(trial.name, passed, by_output[worst], "" if passed else f"{worst} differs{suspect}")


def output_db(
    expected: Array | list[Any], actual: Array | list[Any], feed: Tensors, paddings: Paddings | None = None
) -> float:
    """Return the SQNR of one output in dB, ignoring padded positions, where the two models may differ."""
    if isinstance(expected, list) and isinstance(actual, list) and len(expected) == len(actual):  # a sequence
        parts = (
            (list(a.values()), list(b.values())) if isinstance(a, dict) else (a, b)
            for a, b in zip(expected, actual, strict=True)
        )
        return min((output_db(np.asarray(a), np.asarray(b), feed, paddings) for a, b in parts), default=EXACT_DB)
    expected, actual = np.asarray(expected), np.asarray(actual)
    if expected.dtype.kind in "OSU":
        return EXACT_DB if np.array_equal(expected, actual) else -EXACT_DB
    return sqnr([at_real_tokens(expected, feed, paddings)], [at_real_tokens(actual, feed, paddings)])
