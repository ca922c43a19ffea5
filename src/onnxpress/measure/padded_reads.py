"""Keep made-up padding from asking a question that the original has no answer to.

A classifier reads the first position. If that is padding, and the model lets padded positions see no key, what it
finds there is an average over all the padding, and changes with the length of the batch.
"""

from __future__ import annotations

import numpy as np

from onnxpress.measure.checks import CLOSE_DB, Trial, decibels, make_trial
from onnxpress.tasks.frontend import Runner
from onnxpress.tasks.generation.generator import Generator


def with_an_answer(trial: Trial, original: Runner) -> Trial:
    """`trial`, or if one more column of padding changes the original's answer, the same with a real first token."""
    mask = trial.feed.get("attention_mask")
    if trial.expected is None or mask is None or mask.ndim != 2 or mask[:, 0].all():
        return trial
    if isinstance(original, Generator):  # it reads the last positions, which a further column would move
        return trial
    by_token = [name for name, array in trial.feed.items() if array.shape == mask.shape]
    longer = {name: np.pad(trial.feed[name], [(0, 0), (0, 1)]) for name in by_token}
    again = make_trial(trial.name, {**trial.feed, **longer}, original).expected or {}
    pooled = [name for name, array in again.items() if np.shape(array) == np.shape(trial.expected[name])]
    if decibels((trial.expected[name] for name in pooled), (again[name] for name in pooled)) >= CLOSE_DB:
        return trial
    feed = {name: array.copy() for name, array in trial.feed.items()}
    for name in by_token:  # a copy of each row's first real token
        feed[name][:, 0] = feed[name][np.arange(len(mask)), mask.argmax(1)]
    return make_trial(f"{trial.name}, first token real", feed, original, trial.paddings)
