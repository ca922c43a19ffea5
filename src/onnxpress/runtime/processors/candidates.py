"""Candidate labels for zero-shot classifiers, where each call may name the labels to choose among."""

from __future__ import annotations

import copy
import dataclasses
import importlib.resources
import tomllib
from collections.abc import Sequence
from typing import ClassVar, Literal, Self

from onnxpress.errors import OnnxpressError
from onnxpress.runtime.processors.processor import Processor
from onnxpress.runtime.sample import Kind, Sample

MAX_CANDIDATES = 1000


class CandidatesProcessor(Processor):
    """The base class of zero-shot processors. `labels` holds the default candidates."""

    calibration_candidates: ClassVar[int]

    def with_labels(self, labels: tuple[str, ...]) -> Self:
        other = copy.copy(self)
        other.labels = labels
        return other

    def for_calibration(self, sample: Sample, number: int) -> Sample:
        """Give each calibration sample different candidates, so that calibration does not overfit the test labels."""
        labels, count = built_in_candidates(self.task.kind, "calibration"), self.calibration_candidates
        chosen = (labels[(number * count + step) % len(labels)] for step in range(count))
        return dataclasses.replace(sample, candidates=tuple(chosen))

    @property
    def has_built_in_labels(self) -> bool:
        return self.labels == built_in_candidates(self.task.kind, "default")

    def refuse_numbered_labels(self, samples: Sequence[Sample]) -> None:
        if self.has_built_in_labels and any((sample.label or "").isdecimal() for sample in samples):
            raise OnnxpressError("they are numbers, and no --labels gave their names")


def built_in_candidates(kind: Kind, use: Literal["default", "calibration"]) -> tuple[str, ...]:
    listed = importlib.resources.files(__package__).joinpath("candidates.toml").read_text(encoding="utf-8")
    return tuple(tomllib.loads(listed)[kind.value][use])


def default_candidates(kind: Kind, given: Sequence[str] | None) -> tuple[str, ...]:
    return built_in_candidates(kind, "default") if given is None else checked_candidates(given, fewest=2)


def candidates_in(samples: Sequence[Sample]) -> tuple[str, ...]:
    """Return the samples' distinct labels, or () if they are numbers, or too few or too many to be candidates."""
    # Labels are matched in any letter case, so two spellings of one would be a tie that only one of them wins.
    single = [sample for sample in samples if sample.text_pair is None]  # a pair's label is a class of NLI
    names = {sample.label.casefold(): sample.label for sample in reversed(single) if sample.label}
    is_usable = 2 <= len(names) <= MAX_CANDIDATES and not any(map(str.isdecimal, names))
    return tuple(sorted(names.values())) if is_usable else ()


def checked_candidates(labels: Sequence[str], fewest: int = 1) -> tuple[str, ...]:
    if not all(isinstance(label, str) and label.strip() for label in labels) or len(set(labels)) < len(labels):
        raise OnnxpressError("--labels has a label that is empty, given twice or not text. Name each candidate once.")
    if not fewest <= len(labels) <= MAX_CANDIDATES:
        raise OnnxpressError(
            f"--labels takes {fewest} to {MAX_CANDIDATES:,} candidates, parted by commas, not {len(labels):,}."
        )
    return tuple(labels)
