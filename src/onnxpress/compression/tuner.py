"""Define the goal of tuning, the candidates that it makes, and the tuner that measures them."""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Iterable, Iterator, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx_ir as ir

from onnxpress.compression.calibration import Calibrated, Observed, observe
from onnxpress.compression.workbench import Workbench
from onnxpress.errors import OnnxpressError
from onnxpress.evaluation.fidelity import Reference
from onnxpress.progress import Progress
from onnxpress.quantization.plan import Plan
from onnxpress.quantization.settings import Settings
from onnxpress.rewrites.rewrite import Context
from onnxpress.runtime.answer import Answer
from onnxpress.runtime.sample import Sample
from onnxpress.runtime.tensors import Runner, Tensors

_MARGIN = 1.2  # the budget must still hold when the error is multiplied by this
Recipe = Mapping[str, Any]  # each step's choice, by its key; replayed on the same samples, it gives the same file


@dataclass(frozen=True)
class SavedPlan:
    """The choices that produced one file, which the manifest stores so that `--plan` can replay them."""

    recipe: Recipe
    budget: float
    samples: str  # the fingerprint of the calibration samples
    origin: str
    sha256: str
    is_this_version: bool = True  # onnxpress has not changed since, so a replay must give the same bytes


@dataclass(frozen=True)
class Goal:
    """The requirements for one precision's file. `budget` is its lowest allowed agreement with the original model."""

    settings: Settings
    rewriting: Context
    budget: float
    max_size: int | None
    search_seconds: float
    replayed: SavedPlan | None = None


@dataclass(frozen=True)
class Score:
    sqnr: float  # in dB, on the validation samples
    out_of_domain_sqnr: float | None
    meets_budget: bool

    @property
    def worst_db(self) -> float:
        return min(self.sqnr, self.sqnr if self.out_of_domain_sqnr is None else self.out_of_domain_sqnr)

    def loss_db(self, better: Score) -> float:
        """Return the SQNR lost against `better`, on the validation or the out-of-domain samples, whichever is worse."""
        return max(better.sqnr - self.sqnr, (better.out_of_domain_sqnr or 0) - (self.out_of_domain_sqnr or 0))


@dataclass(frozen=True)
class Candidate:
    """A graph and a plan for quantizing it, with the choices of the tuning steps that led to them."""

    model: Calibrated
    recipe: Recipe = field(default_factory=dict)
    notes: tuple[str, ...] = ()
    ranking: tuple[str, ...] = ()  # the most sensitive weights first, if they were ranked

    @property
    def quantizes(self) -> bool:
        return any(choice.scheme for choice in self.model.plan.values())

    def after(self, key: str, choice: object, model: Calibrated) -> Candidate:
        return dataclasses.replace(self, model=model, recipe={**self.recipe, key: choice})

    def noting(self, *notes: str) -> Candidate:
        return dataclasses.replace(self, notes=(*self.notes, *notes))


@dataclass(frozen=True)
class Tuner:
    """Runs candidates for one goal on the calibration and validation samples. It never sees the test samples."""

    graph: ir.Model  # packed and in float, before calibration changes its weights
    goal: Goal
    bench: Workbench
    calibration: Sequence[Sample]
    validation: Reference
    out_of_domain: Reference | None
    progress: Progress
    least_db: float | None = None  # if set, a candidate meets the budget when its validation SQNR reaches this
    # Copies of a tuner share this, so that the last graph's statistics serve every precision.
    _statistics: dict[ir.Model, Observed] = field(default_factory=dict)
    # Each copy has its own scores, since they depend on the goal. They do not keep a candidate's weights in memory.
    _scores: MutableMapping[Calibrated, Score] = field(default_factory=weakref.WeakKeyDictionary, init=False)

    def observed(self) -> Observed:
        """Return the statistics of the graph's activations. They are large, so only one graph's are cached."""
        if self.graph not in self._statistics:
            self._statistics.clear()
            feeds = self.feeds("Collecting activation statistics")
            self._statistics[self.graph] = observe(self.graph, self.bench, feeds)
        return self._statistics[self.graph]

    def feeds(self, stage: str) -> Iterator[Tensors]:
        """Yield the calibration samples, or else the validation ones, unbatched so that no padding is counted."""
        samples = self.calibration or self.validation.samples
        for index, batch in enumerate(self.validation.processor.batches(samples, size=1)):
            self.progress(stage, index / len(samples))
            yield batch.feed

    def tokens_a_sample(self, candidate: Candidate) -> float:
        """Return the calibration samples' mean length, weighted by length, or 0 for an uncalibrated candidate."""
        return max((seen.length for seen in self.observed().values()), default=0) if candidate.model.layer_db else 0

    def open(self, model: Calibrated, plan: Plan) -> Runner:
        return self.bench.open(model.graph, self.goal.settings, plan)

    def few(self, count: int) -> Reference:
        """Return at most `count` evenly spaced validation samples, for measurements that are repeated often."""
        return self.validation.every(-(-len(self.validation.samples) // count))

    def sqnr(self, reference: Reference, model: Calibrated, plan: Plan) -> float:
        return reference.db(reference.answers(self.open(model, plan)))

    def fits(self, model: Calibrated, plan: Plan) -> bool:
        most = self.goal.max_size
        return most is None or self.bench.size(model.graph, self.goal.settings, plan) <= most

    def score(self, candidate: Candidate, stage: str = "Measuring the plan") -> Score:
        """Return the candidate's score, which is measured only once."""
        if (model := candidate.model) not in self._scores:
            self.progress(stage, None)
            self._scores[model] = self.measure(model, model.plan)
        return self._scores[model]

    def measure(self, model: Calibrated, plan: Plan, out_of_domain: bool = True) -> Score:
        run = self.open(model, plan)
        answers, other = self.validation.answers(run), self.out_of_domain
        other_sqnr = other.db(other.answers(run)) if out_of_domain and other and model.static_scales else None
        calibrated_on = {sample.id for sample in self.calibration} if model.layer_db else set()
        seen = [sample.id in calibrated_on for sample in self.validation.samples]
        sqnr = self.validation.db(answers)
        if self.least_db is not None:
            return Score(sqnr, other_sqnr, sqnr >= self.least_db)
        return Score(sqnr, other_sqnr, meets_with_margin(self.validation, answers, seen, self.goal.budget))


def refuse_unknown(names: Iterable[str], known: Iterable[str]) -> None:
    if unknown := set(names) - set(known):
        raise OnnxpressError(f"The plan names {min(unknown)}, which this model lacks. Build without --plan.")


def meets_with_margin(
    reference: Reference, answers: Sequence[Answer], calibrated_on: Sequence[bool], budget: float
) -> bool:
    """Return whether the budget holds with a safety margin, so that it should also hold on the test samples."""
    if not reference.fidelity(answers, budget).met:
        return False
    # Calibration overfits its samples, so their error is inflated by their lead over the held-out samples.
    seen_db, unseen_db = (reference.db(answers, [flag == side for flag in calibrated_on]) for side in (True, False))
    overfit = max(10 ** ((seen_db - unseen_db) / 20), 1) if len(set(calibrated_on)) > 1 else 1
    stretches = [_MARGIN * (overfit if flag else 1) for flag in calibrated_on]
    # An error that happened to fall harmlessly here may fall the other way on the next sample.
    worse = (with_errors_scaled(reference, answers, [sign * own for own in stretches]) for sign in (1, -1))
    return all(reference.fidelity(own, budget).met for own in worse)


def with_errors_scaled(reference: Reference, answers: Sequence[Answer], factors: Sequence[float]) -> list[Answer]:
    """Return `answers` with each one's difference from the expected answer multiplied by its factor."""
    return [
        dataclasses.replace(answer, values=right.values + (answer.values - right.values) * factor)
        for right, answer, factor in zip(reference.expected, answers, factors, strict=True)
    ]
