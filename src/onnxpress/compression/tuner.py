"""What the steps of tuning work on, and how they measure what they propose."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import onnx_ir as ir

from onnxpress.compression.calibration import Calibrated, observe
from onnxpress.compression.rewriting import Rewritten
from onnxpress.compression.workbench import Workbench
from onnxpress.evaluation.fidelity import Reference
from onnxpress.progress import Progress
from onnxpress.quantization.plan import Plan
from onnxpress.quantization.settings import Settings
from onnxpress.results import Pruning
from onnxpress.rewrites.rewrite import Context
from onnxpress.runtime.answer import Answer
from onnxpress.runtime.sample import Sample
from onnxpress.runtime.tensors import Runner, Tensors

if TYPE_CHECKING:
    from onnxpress.compression.pruning.pruner import Pruner

_MARGIN = 1.2  # the budget must hold with this much more error
Recipe = Mapping[str, Any]  # what each step chose, by its key. With the same samples it leads to the same file.


@dataclass(frozen=True)
class SavedPlan:
    """How one file was made, as its manifest keeps that for `--plan`."""

    recipe: Recipe
    budget: float
    samples: str  # the fingerprint of what it was calibrated on
    origin: str
    sha256: str


@dataclass(frozen=True)
class Goal:
    """All that was asked of one file."""

    settings: Settings
    rewriting: Context
    budget: float
    max_size: int | None
    search_seconds: float
    calibrates: bool
    replayed: SavedPlan | None = None
    expects_same_bytes: bool = False  # the replayed plan is from this version of onnxpress
    prune_seconds: float = 0
    least_db: float | None = None  # after pruning: the SQNR on the validation samples that stands for the budget


@dataclass(frozen=True)
class PruningRows:
    fitting: Sequence[Sample]
    selections: Sequence[Reference]  # a size must meet the budget on each: the rows as given, and perturbed


@dataclass(frozen=True)
class Score:
    sqnr: float  # in dB, on the validation samples
    out_of_domain_sqnr: float | None
    meets_budget: bool

    @property
    def worst_db(self) -> float:
        return min(self.sqnr, self.sqnr if self.out_of_domain_sqnr is None else self.out_of_domain_sqnr)

    def loss_db(self, better: Score) -> float:
        """On the validation samples or on the out-of-domain ones, whichever lose more."""
        return max(better.sqnr - self.sqnr, (better.out_of_domain_sqnr or 0) - (self.out_of_domain_sqnr or 0))


@dataclass(frozen=True)
class Candidate:
    """A graph and a plan for quantizing it, after some of the steps."""

    model: Calibrated
    uncalibrated: ir.Model  # the float graph before calibration changed its weights
    recipe: Recipe = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    ranking: tuple[str, ...] = ()  # the most sensitive weights first, if they were ranked
    score: Score | None = None
    pruning: Pruning | None = None
    unpacked: ir.Model | None = None  # the pruned graph before the packing rewrites

    def after(self, key: str, choice: object, model: Calibrated) -> Candidate:
        return dataclasses.replace(self, model=model, recipe={**self.recipe, key: choice}, score=None)

    def noting(self, *notes: str) -> Candidate:
        return dataclasses.replace(self, notes=(*self.notes, *notes))


class Tuner:
    """Runs candidates on the calibration and validation samples. It never sees the test samples."""

    def __init__(
        self,
        rewritten: Rewritten,
        bench: Workbench,
        calibration: Sequence[Sample],
        validation: Reference,
        out_of_domain: Reference | None,
        progress: Progress,
        pruning: PruningRows | None = None,
    ) -> None:
        self.rewritten, self.bench, self.calibration, self.progress = rewritten, bench, calibration, progress
        self.validation, self.out_of_domain = validation, out_of_domain
        self.pruning = pruning
        self.pruner: Pruner | str | None = None  # made when first needed, and kept for the next precision
        # The activations' statistics serve every precision.
        self.observed = functools.cache(
            lambda graph: observe(graph, bench, self.feeds("Collecting activation statistics"))
        )

    def feeds(self, stage: str) -> Iterator[Tensors]:
        """One sample at a time, so that no padding is counted."""
        samples = self.calibration or self.validation.samples
        for index, batch in enumerate(self.validation.processor.batches(samples, size=1)):
            self.progress(stage, index / len(samples))
            yield batch.feed

    def tokens_a_sample(self, candidate: Candidate) -> float:
        """In the calibration samples, weighted by their work, at the layer that has the most. 0 without calibration."""
        observed = self.observed(candidate.uncalibrated) if candidate.model.layer_db else {}
        return max((seen.length for seen in observed.values()), default=0)

    def open(self, model: Calibrated, plan: Plan, goal: Goal) -> Runner:
        return self.bench.open(model.graph, goal.settings, plan)

    def fits(self, model: Calibrated, plan: Plan, goal: Goal) -> bool:
        return goal.max_size is None or self.bench.size(model.graph, goal.settings, plan) <= goal.max_size

    def scored(self, candidate: Candidate, goal: Goal, stage: str) -> tuple[Candidate, Score]:
        """The candidate keeps its score, so that the next step need not measure it again."""
        if (score := candidate.score) is None:
            self.progress(stage, None)
            score = self.score(candidate.model, candidate.model.plan, goal)
        return dataclasses.replace(candidate, score=score), score

    def score(self, model: Calibrated, plan: Plan, goal: Goal, out_of_domain: bool = True) -> Score:
        run = self.open(model, plan, goal)
        answers, other = self.validation.answers(run), self.out_of_domain
        other_sqnr = other.db(other.answers(run)) if out_of_domain and other and model.static_scales else None
        calibrated_on = {sample.id for sample in self.calibration} if model.layer_db else set()
        seen = [sample.id in calibrated_on for sample in self.validation.samples]
        sqnr = self.validation.db(answers)
        if goal.least_db is not None:
            return Score(sqnr, other_sqnr, sqnr >= goal.least_db)
        return Score(sqnr, other_sqnr, meets_with_margin(self.validation, answers, seen, goal.budget))


def meets_with_margin(
    reference: Reference, answers: Sequence[Answer], calibrated_on: Sequence[bool], budget: float
) -> bool:
    """Whether the budget holds with a safety margin, so that it should also hold on the test samples."""
    if not reference.fidelity(answers, budget).met:
        return False
    # Calibration overfits the samples that it saw, by as much as they now beat the ones that it did not see.
    seen_db, unseen_db = (reference.db(answers, [flag == side for flag in calibrated_on]) for side in (True, False))
    overfit = max(10 ** ((seen_db - unseen_db) / 20), 1) if len(set(calibrated_on)) > 1 else 1
    stretches = [_MARGIN * (overfit if flag else 1) for flag in calibrated_on]
    # An error that happened to fall harmlessly here may fall the other way on the next sample.
    for sign in (1, -1):
        worse = [
            dataclasses.replace(answer, values=right.values + (answer.values - right.values) * sign * stretch)
            for right, answer, stretch in zip(reference.expected, answers, stretches, strict=True)
        ]
        if not reference.fidelity(worse, budget).met:
            return False
    return True
