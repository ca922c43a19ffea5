"""Compare two models from raw inputs. Each prepares its inputs and reads its outputs with its own processor."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from onnxpress.evaluation.checks import CLOSE_DB, ONLY_RANDOM_INPUTS
from onnxpress.evaluation.fidelity import LabelScorer, Reference
from onnxpress.evaluation.model_settings import ModelSettings, differences
from onnxpress.evaluation.retrieval import Searcher, retrieval_checks
from onnxpress.evaluation.telling_samples import variations
from onnxpress.results import Check, Comparison, Fidelity
from onnxpress.runtime.answer import Answer
from onnxpress.runtime.processors.candidates import CandidatesProcessor
from onnxpress.runtime.processors.processor import Processor
from onnxpress.runtime.sample import Sample
from onnxpress.runtime.tensors import Runner

_SAME_NORM = 0.1  # quantizing moves the mean length of vectors by far less than this share


@dataclass(frozen=True)
class Side:
    name: str
    run: Runner
    processor: Processor
    settings: ModelSettings | None  # None if it borrows the other side's processor

    def answers(self, samples: Sequence[Sample], labels: Sequence[str]) -> list[Answer]:
        """Return this model's answers, with the classes in the order of `labels` if they are a permutation of it."""
        answers, own = self.processor.answers(self.run, samples), list(self.processor.labels)
        is_reordered = own != list(labels) and sorted(own) == sorted(set(labels))
        is_by_class = all(answer.values.shape[-1] == len(own) for answer in answers)
        if not (is_reordered and is_by_class) or isinstance(self.processor, CandidatesProcessor):
            return answers
        order = list(map(own.index, labels))
        return [dataclasses.replace(answer, values=answer.values[..., order]) for answer in answers]


class Pairing:
    """Runs the reference model once, and compares any number of candidates with its answers."""

    def __init__(
        self, reference: Side, judge: Processor, samples: Sequence[Sample], is_made_up: bool, searcher: Searcher | None
    ) -> None:
        if isinstance(judge, CandidatesProcessor):  # both sides choose among the same labels
            samples = [dataclasses.replace(sample, candidates=sample.candidates or judge.labels) for sample in samples]
        self._reference, self._judge, self._is_made_up = reference, judge, is_made_up
        self._expected, self._searcher = self._asked(samples), searcher
        self.scorer = LabelScorer(lambda more: reference.answers(more, judge.labels), self._expected)

    def compare(self, candidate: Side, leeway: float, least: float | None) -> tuple[list[Comparison], list[Check]]:
        reference, labels, expected = self._reference, self._judge.labels, self._expected

        def fidelity(theirs: Reference, ours: Sequence[Answer]) -> Fidelity:
            return theirs.fidelity(ours, self._judge.metric.budget(len(ours), leeway, least))

        answers = candidate.answers(expected.samples, labels)
        score = self.scorer.score(lambda more: candidate.answers(more, labels), answers)
        retrieval = self._searcher.compare(candidate.run, candidate.processor) if self._searcher else None
        found = dataclasses.replace(fidelity(expected, answers), score=score, retrieval=retrieval)
        is_unproven = found.met and self._is_made_up and found.db < CLOSE_DB
        checks = [ONLY_RANDOM_INPUTS] if is_unproven else []
        failed = [check for check in retrieval_checks(retrieval) if not check.passed]
        checks += [dataclasses.replace(check, name=f"{check.name}, by {candidate.name}") for check in failed]
        main = Comparison(reference.name, candidate.name, None if is_unproven else found.met and not failed, found)
        if reference.settings is None or candidate.settings is None:
            return [main], checks
        before = differences(reference.settings.before, candidate.settings.before)
        after = differences(reference.settings.after, candidate.settings.after)
        comparisons = [dataclasses.replace(main, differences=(*before, *after))]
        note = "it changes the predictions even where the networks agree"
        checks += [Check(f"the same {item.setting}", False, note=note) for item in after]
        for variation in variations(reference.processor, candidate.processor, expected.samples):
            if variation.why_not:
                checks.append(Check(variation.description, None, note=variation.why_not))
                continue
            varied = fidelity(self._asked(variation.for_reference), candidate.answers(variation.for_candidate, labels))
            comparisons.append(
                Comparison(reference.name, candidate.name, varied.met, varied, (), variation.description)
            )
        return comparisons, checks + list(self._norm_check(answers))

    def _asked(self, samples: Sequence[Sample]) -> Reference:
        return Reference(self._judge, samples, self._reference.answers(samples, self._judge.labels))

    def _norm_check(self, answers: Sequence[Answer]) -> Iterator[Check]:
        """Yield a failed check if the embeddings' norms differ, which a cosine hides but a dot product does not."""
        if self._judge.metric.name != "cosine":
            return
        theirs, ours = (
            np.mean([np.linalg.norm(a.values) for a in side]) for side in (self._expected.expected, answers)
        )
        if abs(ours - theirs) > _SAME_NORM * theirs:
            yield Check(
                "the vectors' lengths", False, note=f"they average {ours:.3g}, and the reference's {theirs:.3g}"
            )
