"""Test masks with values other than 0 and 1, to catch a rewrite that treats such a mask as plain padding."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from onnxpress.evaluation.checks import Trial, make_trial
from onnxpress.evaluation.dummy_inputs import make_feed, unseen_cases
from onnxpress.graph.ports import InputSpec
from onnxpress.runtime.padding import Paddings, is_mask
from onnxpress.runtime.tensors import Array, Runner

# An additive mask turns a 2 into a bias of 10,000, at which fp32 keeps only three decimals of a score.
_LEAST_DB = 50.0
_LENGTH = 32


def odd_mask_trials(
    inputs: Sequence[InputSpec], original: Callable[[], Runner], paddings: Paddings | None
) -> list[Trial]:
    """Return a trial for each unusual mask that the original accepts. `original` is opened only if there is a mask."""
    masks = [spec for spec in inputs if is_mask(spec.name) and len(spec.shape) == 2 and not spec.padding]
    case = next((case for case in unseen_cases(inputs, _LENGTH) if case.padding == "right"), None)
    if not masks or case is None:
        return []
    run, plain, trials = original(), make_feed(inputs, case), []
    for spec in masks:
        for name, values in _variants(plain[spec.name], every_position_counts=paddings == {}):
            feed = {**plain, spec.name: values.astype(spec.dtype)}
            trial = make_trial(f"{spec.name} with {name}", feed, run, paddings)
            # Where padded positions may change, only a 1 is sure to mark a real token.
            trials.append(dataclasses.replace(trial, least_db=_LEAST_DB, marks={**feed, spec.name: values == 1}))
    return [trial for trial in trials if trial.expected is not None]


def _variants(mask: Array, every_position_counts: bool) -> Iterator[tuple[str, Array]]:
    thirds = 3 * np.arange(mask.shape[1]) // mask.shape[1]
    if mask.dtype.kind in "iuf":
        yield "numbered segments", mask * (thirds + 1)
    if mask.dtype.kind in "if":
        yield "-1 for padding", np.where(mask, 1, -1)
    if mask.dtype.kind == "f":
        yield "fractions", mask * np.array([1, 0.7, 0.2])[thirds]
    if every_position_counts:
        yield "a row of padding", mask * (np.arange(len(mask)) > 0)[:, None]
