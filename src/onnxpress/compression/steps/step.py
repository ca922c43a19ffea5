"""What a tuning step is."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Generator, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple

from onnxpress.compression.tuner import Candidate, Goal, Recipe, Tuner
from onnxpress.errors import OnnxpressError

# Yields candidates that are ready to be written and tested, and returns the one for the next step to work on.
Proposals = Generator[Candidate, None, Candidate]


class Shortcut(NamedTuple):
    candidate: Candidate
    goal: Goal  # for the later steps


@dataclasses.dataclass(frozen=True)
class Step(abc.ABC):
    key: ClassVar[str]  # under which a saved plan has its choice
    default: ClassVar[object] = None  # the choice to replay if the plan has none
    tuner: Tuner
    goal: Goal

    @abc.abstractmethod
    def apply(self, candidate: Candidate, choice: Any) -> Candidate: ...

    def choose(self, candidate: Candidate) -> Candidate:
        """The candidate with this step's best choice. A step that offers several has its own `propose` instead."""
        return self.apply(candidate, self.default)

    def propose(self, candidate: Candidate) -> Proposals:
        yield from ()
        return self.choose(candidate)

    def shortcuts(self, candidate: Candidate) -> Iterator[Shortcut]:
        """Faster but lossier candidates. Each gets one try through the later steps, before `propose` is asked."""
        return iter(())


def quantizes(candidate: Candidate) -> bool:
    return any(choice.scheme for choice in candidate.model.plan.values())


def refuse_unknown(names: Sequence[str], known: Recipe) -> None:
    if unknown := set(names) - set(known):
        raise OnnxpressError(f"The plan names {min(unknown)}, which this model lacks. Build without --plan.")
