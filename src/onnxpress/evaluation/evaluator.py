"""Evaluate one written file: its checks, its fidelity on the held-out test samples, and its speed."""

from __future__ import annotations

import dataclasses
import functools
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxpress.answer_kinds import filled
from onnxpress.evaluation.checks import CLOSE_DB, Trial, run_trial
from onnxpress.evaluation.classes import EVERY_CLASS, lost_classes
from onnxpress.evaluation.fidelity import Answering, LabelScorer, Reference
from onnxpress.evaluation.retrieval import Searcher, retrieval_checks
from onnxpress.evaluation.sampling import AMOUNTS
from onnxpress.evaluation.timing import take_turns, time_generating, timed
from onnxpress.results import EXACT_DB, Check, Fidelity, Prediction, Speed
from onnxpress.runtime.answer import Answer
from onnxpress.runtime.clock import processor_time
from onnxpress.runtime.generation.decoder import Generator
from onnxpress.runtime.processors.generation import GeneratingProcessor
from onnxpress.runtime.processors.processor import Processor
from onnxpress.runtime.sample import Kind, Sample
from onnxpress.runtime.tensors import Runner, Tensors, sqnr

_STEADY_DB, _STEADY_SAMPLES, _STEADY_TEXTS = 60.0, 6, 64  # padding flips a rounded value in only a few texts of 100
_STEADINESS, _INVARIANT_DB = "alone and in a batch", 100.0
_PERTURBED = "on perturbed samples"
_GOOD_WHEN_LONG_DB = 20.0
_MOVED_SAMPLES = 8
_DUMMY_LEEWAY_DB, _PLAINLY_WRONG_DB, _TELLING_NUMBERS = 12.0, 10.0, 16
_TIMING_SECONDS, _TIMING_ROUNDS, _TIMED_TOKENS = 0.7, 3, 12


@dataclass(frozen=True)
class MovedSample:
    sample: Sample
    db: float
    before: Prediction
    after: Prediction

    @property
    def changed(self) -> bool:
        """Whether the prediction itself changed, such as its label, and not only its score."""
        return any(kind.decision(value) != kind.decision(kind.of(self.after)) for kind, value in filled(self.before))


@dataclass(frozen=True)
class Verdict:
    fidelity: Fidelity
    checks: tuple[Check, ...]
    moved: tuple[MovedSample, ...]
    reference_db: float

    @property
    def missed_budget(self) -> bool:
        """Whether the budget is missed on the test samples, on their perturbed copies, or by one class."""
        failed = {check.name for check in self.checks if check.passed is False}
        return not self.fidelity.met or not failed.isdisjoint((_PERTURBED, EVERY_CLASS))


class Evaluator:
    """Runs the original model once, and compares any number of files with its answers."""

    def __init__(
        self,
        original: Runner,
        processor: Processor,
        test: Sequence[Sample],
        references: Sequence[Sample],
        trials: Sequence[Trial],
        perturbed: Sequence[Sample] = (),
        searcher: Searcher | None = None,
        untrimmed: Answering | None = None,
    ) -> None:
        """With a trimmed vocabulary, `untrimmed` is the whole original model, and gives the expected test answers."""
        self.processor, self.trials, self._searcher = processor, trials, searcher
        self._on_our_tokens = Reference.of(original, processor, test)
        self.test = Reference(processor, test, untrimmed(test)) if untrimmed else self._on_our_tokens
        self._perturbed = Reference.of(original, processor, perturbed) if perturbed else None
        self.references = Reference.of(original, processor, references)
        self.scorer = LabelScorer(untrimmed or functools.partial(processor.answers, original), self.test)
        self._original_is_steady = (
            processor.task.kind is Kind.FEED or self._alone_db(original, self._on_our_tokens.expected) >= CLOSE_DB
        )

    def verdict(self, run: Runner, budget: float, exact: bool, graph_checked: bool = True) -> Verdict:
        """Evaluate one file. If its graph was not checked in fp32, its shape trials must also reach a minimum SQNR."""
        answers = self.test.answers(run)
        score = self.scorer.score(functools.partial(self.processor.answers, run), answers)
        retrieval = self._searcher.compare(run, self.processor) if self._searcher else None
        fidelity = dataclasses.replace(self.test.fidelity(answers, budget), score=score, retrieval=retrieval)
        # On dummy inputs a quantized file need only give finite answers of the right shape.
        least, db = CLOSE_DB if exact else 1 - EXACT_DB, self._on_our_tokens.db(answers)
        floor = least if exact or graph_checked else min(db - _DUMMY_LEEWAY_DB, _PLAINLY_WRONG_DB)
        checks = [run_trial(trial, run, floor if _is_telling(trial) else least) for trial in self.trials]
        checks = [*_holding_at_long_positions(self.trials, checks), *retrieval_checks(retrieval)]
        if self.processor.task.kind is not Kind.FEED:
            checks.append(self._steadiness(run, answers, db))
        if self.processor.metric.classes is not None:
            lost = lost_classes(self.processor.metric, *self.test.paired(answers), budget)
            checks.append(Check(EVERY_CLASS, not lost, note=f"one class keeps only {lost[0]}" if lost else ""))
        if self._perturbed is not None:
            harder = self._perturbed.fidelity(self._perturbed.answers(run), budget)
            checks.append(Check(_PERTURBED, harder.met, harder.db, harder.in_words))
        reference_db = self.references.db(self.references.answers(run))
        return Verdict(fidelity, tuple(checks), self._moved(answers), reference_db)

    def speeds(self, runs: Sequence[Runner], original: Runner) -> list[tuple[Speed, ...]]:
        """Time `runs` against `original`. All must be single-threaded, as thread pools suffer most on a busy host."""
        if isinstance(original, Generator):
            return [self._generating_speeds((run, original)) for run in runs if isinstance(run, Generator)]
        few = self.test.samples[: AMOUNTS[self.processor.task.kind].timed]
        workloads = {"one at a time": list(self.processor.batches(few[: max(1, len(few) // 4)], size=1))}
        batch = max(self.processor.batches(few), key=lambda batch: len(batch.indices))
        if len(batch.indices) > 1:
            workloads[f"batch of {len(batch.indices)}"] = [batch]
        speeds = []
        for name, batches in workloads.items():
            feeds, count = [batch.feed for batch in batches], sum(len(batch.indices) for batch in batches)
            timers = [functools.partial(_time_all, runner, feeds) for runner in (*runs, original)]
            *ours, theirs = (
                1e3 * statistics.median(times) / count for times in take_turns(timers, _TIMING_SECONDS, _TIMING_ROUNDS)
            )
            speeds.append([Speed(name, own, theirs, theirs / own) for own in ours])
        return list(zip(*speeds, strict=True))

    def _generating_speeds(self, models: Sequence[Generator]) -> tuple[Speed, ...]:
        feed = next(self.processor.batches([dataclasses.replace(self.test.samples[0], continuation=None)])).feed
        assert isinstance(self.processor, GeneratingProcessor)
        tokens = min(_TIMED_TOKENS, self.processor.room(len(self.processor.prompts(feed)[0])))
        timers = [functools.partial(time_generating, model, feed, tokens, processor_time) for model in models]
        ours, theirs = 1e3 * np.median(take_turns(timers, _TIMING_SECONDS, _TIMING_ROUNDS), axis=1)
        return tuple(
            Speed(name, float(ours[part]), float(theirs[part]), float(theirs[part] / ours[part]))
            for part, name in enumerate(("first token", "each next token")[:tokens])
        )

    def _steadiness(self, run: Runner, batched: Sequence[Answer], fidelity_db: float) -> Check:
        db = self._alone_db(run, batched)
        # A last-digit difference in a sum can flip a quantized value, which moves an answer as quantizing does.
        passed = db >= min(_STEADY_DB, fidelity_db - 6)
        if not passed and not self._original_is_steady:
            return Check(_STEADINESS, None, db, "the original's answers depend on padding too")
        return Check(_STEADINESS, passed, db, "" if passed else "an answer depends on its neighbours")

    def _alone_db(self, run: Runner, batched: Sequence[Answer]) -> float:
        is_padded = self.processor.task.kind.is_text and not self.processor.generates
        samples = self.test.samples[: _STEADY_TEXTS if is_padded else _STEADY_SAMPLES]
        alone = self.processor.answers(run, samples, batch_size=1)
        return sqnr((answer.values for answer in batched[: len(alone)]), (answer.values for answer in alone))

    def _moved(self, answers: Sequence[Answer]) -> tuple[MovedSample, ...]:
        """Return the samples whose answers moved most, without any whose answers cannot be compared."""
        predict, pairs = self.processor.task.predict, zip(self.test.expected, answers, strict=True)
        worst = sorted(((sqnr([a.values], [b.values]), a, b) for a, b in pairs), key=lambda entry: entry[0])
        return tuple(
            MovedSample(after.sample, db, predict(before, self.processor), predict(after, self.processor))
            for db, before, after in worst[:_MOVED_SAMPLES]
            if db > -EXACT_DB
        )


def moves_with_batch(checks: Sequence[Check]) -> bool:
    """Return whether a file's answers, alone and in a batch, differed by more than float rounding."""
    return any(check.name == _STEADINESS and check.db is not None and check.db < _INVARIANT_DB for check in checks)


def _holding_at_long_positions(trials: Sequence[Trial], checks: Sequence[Check]) -> list[Check]:
    """Fail the long trials that are far worse than the short ones: rounded positions or RoPE angles drift there."""
    telling = {check: trial for trial, check in zip(trials, checks, strict=True) if check.passed and _is_telling(trial)}
    short = [check.db for check, trial in telling.items() if not trial.is_long and check.db is not None]
    floor = min(min(short, default=-EXACT_DB) - _DUMMY_LEEWAY_DB, _GOOD_WHEN_LONG_DB)
    lost = [check for check, trial in telling.items() if trial.is_long and check.db is not None and check.db < floor]
    note = f"long positions are far less faithful than short ones, at {min(short, default=0):.0f} dB or more"
    return [dataclasses.replace(check, passed=False, note=note) if check in lost else check for check in checks]


def _is_telling(trial: Trial) -> bool:
    """Return whether a trial's SQNR is meaningful. A few output values may all be near zero, inflating any error."""
    return bool(trial.suspect) or sum(map(np.size, (trial.expected or {}).values())) >= _TELLING_NUMBERS


def _time_all(run: Runner, feeds: Sequence[Tensors]) -> float:
    return timed(lambda: [run(feed) for feed in feeds], processor_time)
