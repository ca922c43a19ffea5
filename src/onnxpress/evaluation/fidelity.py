"""Measure how close a model's answers are to the original's, and how both score against the data's labels."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence

import numpy as np

from onnxpress.errors import OnnxpressError
from onnxpress.results import EXACT_DB, Fidelity, Score
from onnxpress.runtime.answer import Answer
from onnxpress.runtime.processors.processor import Processor
from onnxpress.runtime.sample import Sample
from onnxpress.runtime.tensors import Array, Runner, sqnr

_RESAMPLES = 1000
_MIN_SCORED = 8
Answering = Callable[[Sequence[Sample]], list[Answer]]  # a model with its pre- and post-processing


class Reference:
    """The original model's answers to some samples, which other models are compared with."""

    def __init__(self, processor: Processor, samples: Sequence[Sample], expected: Sequence[Answer]) -> None:
        self.processor, self.samples, self.expected = processor, samples, expected

    @classmethod
    def of(cls, original: Runner, processor: Processor, samples: Sequence[Sample]) -> Reference:
        return cls(processor, samples, processor.answers(original, samples))

    def every(self, stride: int) -> Reference:
        return Reference(self.processor, self.samples[::stride], self.expected[::stride])

    def answers(self, run: Runner) -> list[Answer]:
        return self.processor.answers(run, self.samples)

    def db(self, actual: Sequence[Answer], among: Sequence[bool] = ()) -> float:
        pairs = list(itertools.compress(zip(self.expected, actual, strict=True), among or itertools.repeat(True)))
        return sqnr((right.values for right, _ in pairs), (answer.values for _, answer in pairs))

    def paired(self, actual: Sequence[Answer]) -> tuple[list[Answer], list[Answer]]:
        """Return both models' answers, leaving out per-token answers whose texts were tokenized differently."""
        pairs = [(a, b) for a, b in zip(self.expected, actual, strict=True) if not _split_differently(a, b)]
        return [a for a, _ in pairs], [b for _, b in pairs]

    def fidelity(self, actual: Sequence[Answer], budget: float) -> Fidelity:
        """Measure agreement by the task's metric. An answer that `paired` leaves out counts as wholly wrong."""
        metric, (theirs, ours), count = self.processor.metric, self.paired(actual), len(actual)
        comparable = bool(ours) and all(
            a.values.shape == b.values.shape and np.isfinite(b.values).all() for a, b in zip(theirs, ours, strict=True)
        )
        agreement = min(metric.agreement(theirs, ours), 1.0) * (len(ours) / count) if comparable else 0.0
        divergence = metric.divergence(theirs, ours) if metric.divergence and comparable else None
        words = metric.in_words.format(value=agreement, samples=count, count=round(agreement * count))
        db = sqnr((a.values for a in theirs), (b.values for b in ours)) if ours else -EXACT_DB
        return Fidelity(db, metric.name, agreement, budget, count, None, divergence, words)


def _split_differently(a: Answer, b: Answer) -> bool:
    return a.values.shape != b.values.shape and bool(a.tokens and b.tokens and a.tokens.tokens != b.tokens.tokens)


class LabelScorer:
    """Scores a model and the original against the data's labels. `note` says why labels could not be scored."""

    def __init__(self, original: Answering, reference: Reference) -> None:
        self._processor, self._scorer = reference.processor, reference.processor.task.scorer
        self._questions = self._scorer.questions(reference.samples) if self._scorer else []
        self._before: Array | None = None
        self.note = ""
        if len(self._questions) >= _MIN_SCORED:
            try:
                self._before = self._tally(original, reference.expected)
            except OnnxpressError as error:
                self.note = f"The data's labels were not scored: {error}."
        elif self._questions:
            self.note = f"The data's labels were not scored: that takes at least {_MIN_SCORED} labelled samples."

    def score(self, model: Answering, known: Sequence[Answer]) -> Score | None:
        if self._scorer is None or self._before is None:
            return None
        return paired_score(self._scorer.measure, self._before, self._tally(model, known), self._scorer.total)

    def _tally(self, model: Answering, known: Sequence[Answer]) -> Array:
        """Score `model` on each labelled sample, reusing the answers in `known`."""
        assert self._scorer is not None
        by_id: dict[str | None, Answer] = {answer.sample.id: answer for answer in known if answer.sample.id is not None}
        fresh = iter(model([sample for sample in self._questions if sample.id not in by_id]))
        return self._scorer.tally([by_id.get(sample.id) or next(fresh) for sample in self._questions], self._processor)


def paired_score(measure: str, before: Array, after: Array, total: Callable[[Array], float]) -> Score:
    """Total two models' results for the same rows, with bootstrap intervals."""
    # Both are resampled with the same rows, which makes the interval of the change much the narrowest.
    draws = np.random.default_rng(0).integers(0, len(before), (_RESAMPLES, len(before)))
    befores, afters = (np.array([total(rows[draw]) for draw in draws]) for rows in (before, after))
    intervals = (_interval(befores), _interval(afters), _interval(afters - befores))
    return Score(measure, total(before), total(after), *intervals, samples=len(before))


def _interval(values: Array) -> tuple[float, float]:
    low, high = np.percentile(values, [2.5, 97.5])
    return float(low), float(high)
