"""Estimate how much more error a pruned model could have and still meet its budget on unseen data."""

from __future__ import annotations

import bisect
import itertools
import math
import statistics
from collections.abc import Sequence

from onnxpress.compression.tuner import with_errors_scaled
from onnxpress.evaluation.classes import lost_classes
from onnxpress.evaluation.fidelity import Reference
from onnxpress.runtime.answer import Answer

_FOLDS, _ONE_SIDED_95 = 10, 1.645
_MOST_DB, _STEP_DB = 12, 0.25


def spare_db(reference: Reference, answers: Sequence[Answer], budget: float) -> float:
    """Return the dB by which the error of `answers` could grow within `budget`. It is negative if they miss it."""
    levels = [step * _STEP_DB for step in range(-int(_MOST_DB / _STEP_DB), int(_MOST_DB / _STEP_DB) + 1)]
    failing = bisect.bisect_left(levels, True, lo=1, key=lambda db: not _holds(reference, answers, budget, db))
    return levels[failing - 1]


def _holds(reference: Reference, answers: Sequence[Answer], budget: float, more_db: float) -> bool:
    metric, expected = reference.processor.metric, reference.expected
    worse = with_errors_scaled(reference, answers, [10 ** (more_db / 20)] * len(answers))
    agreement = reference.fidelity(worse, budget).agreement
    if metric.counts_samples:  # as in Wilson's interval, the spread is the one that the budget itself would have
        error = math.sqrt(budget * (1 - budget) / len(expected))
    else:  # neighbouring rows may be alike, as one query's documents are, so they stay in one fold
        ends = [len(expected) * fold // _FOLDS for fold in range(_FOLDS + 1)]
        folds = [metric.agreement(expected[a:b], worse[a:b]) for a, b in itertools.pairwise(ends) if b > a]
        error = statistics.stdev(folds) / math.sqrt(len(folds))
    return agreement - _ONE_SIDED_95 * error >= budget and not lost_classes(metric, expected, worse, budget)
