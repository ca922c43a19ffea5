"""Tell from the tuning samples whether a budget will also hold on samples that tuning has not seen."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from onnxpress.measure.fidelity import Judge
from onnxpress.tasks.task import Answer

_MARGIN = 1.2  # the budget must hold with this much more error


def meets_with_margin(judge: Judge, answers: Sequence[Answer], calibrated_on: Sequence[bool], budget: float) -> bool:
    if not judge.fidelity(answers, budget).met:
        return False
    # Calibration flatters the samples that it saw, by as much as they now beat the ones that it did not see.
    seen_db, unseen_db = (judge.db(answers, [flag == side for flag in calibrated_on]) for side in (True, False))
    flattery = max(10 ** ((seen_db - unseen_db) / 20), 1) if len(set(calibrated_on)) > 1 else 1
    stretches = [_MARGIN * (flattery if flag else 1) for flag in calibrated_on]
    # An error that happened to fall harmlessly here may fall the other way on the next sample.
    for sign in (1, -1):
        worse = [
            dataclasses.replace(answer, values=right.values + (answer.values - right.values) * sign * stretch)
            for right, answer, stretch in zip(judge.expected, answers, stretches, strict=True)
        ]
        if not judge.fidelity(worse, budget).met:
            return False
    return True
