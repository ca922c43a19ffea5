"""Tuning as a list of steps. Each can propose a choice by measuring, and can apply a choice that a plan has saved."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from onnxpress.compression.calibration import Calibrated
from onnxpress.compression.steps.attention import IntegerAttention
from onnxpress.compression.steps.convolutions import FloatStem, IntegerConvolutions
from onnxpress.compression.steps.fallback import PrecisionFallback
from onnxpress.compression.steps.linear_layers import Calibration, HadamardRotation, StaticScales
from onnxpress.compression.steps.pruning import Prune
from onnxpress.compression.steps.step import Step
from onnxpress.compression.tuner import Candidate, Goal, Recipe, Tuner
from onnxpress.errors import OnnxpressError
from onnxpress.quantization.plan import plain_plan
from onnxpress.quantization.sites import find_weights


class PackAndFuse(Step):
    """Remove padding and merge Q, K and V. A lossy step that changes the graph's structure belongs before this one."""

    key, default = "packed", True

    def apply(self, candidate: Candidate, choice: bool) -> Candidate:
        graph = self.tuner.rewritten.packed(candidate.model.graph)
        plain = Calibrated(graph, plain_plan(find_weights(graph), self.goal.settings), {}, {})
        return dataclasses.replace(candidate, model=plain, uncalibrated=graph, score=None)


STEPS: tuple[type[Step], ...] = (
    Prune,
    PackAndFuse,
    Calibration,
    IntegerConvolutions,
    FloatStem,
    IntegerAttention,
    StaticScales,
    HadamardRotation,
    PrecisionFallback,
)


def proposals(tuner: Tuner, goal: Goal) -> Iterator[Candidate]:
    """The fastest candidate that should meet the budget; then, for as long as more are asked for, closer ones."""
    return _through(STEPS, tuner, goal, _start(tuner))


def _through(kinds: Sequence[type[Step]], tuner: Tuner, goal: Goal, candidate: Candidate) -> Iterator[Candidate]:
    for index, kind in enumerate(kinds):
        step = kind(tuner, goal)
        for shortcut in step.shortcuts(candidate):
            yield from itertools.islice(_through(kinds[index + 1 :], tuner, shortcut.goal, shortcut.candidate), 1)
        candidate = yield from step.propose(candidate)


def replay(tuner: Tuner, goal: Goal, recipe: Recipe) -> Candidate:
    if unknown := {key for key, choice in recipe.items() if choice} - {step.key for step in STEPS}:
        raise OnnxpressError(f"The plan has the step {min(unknown)}, which this onnxpress lacks. Upgrade it.")
    candidate = _start(tuner)
    for step in STEPS:
        if choice := recipe.get(step.key, step.default):
            candidate = step(tuner, goal).apply(candidate, choice)
    return candidate


def reads_samples(recipe: Recipe) -> bool:
    """Whether other samples would lead to another file."""
    return any(
        recipe.get(step.key) for step in (Prune, Calibration, IntegerConvolutions, IntegerAttention, HadamardRotation)
    )


def _start(tuner: Tuner) -> Candidate:
    return Candidate(Calibrated(tuner.rewritten.canonical, {}, {}, {}), tuner.rewritten.canonical)
