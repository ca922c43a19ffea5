"""A model's answer to one sample as numbers, and a metric that compares two models' answers."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from tokenizers import Encoding

from onnxpress.runtime.sample import Sample
from onnxpress.runtime.tensors import Array, Tensors

_ONE_SIDED_95 = 1.645  # standard deviations


@dataclass(frozen=True)
class Answer:
    """The numbers that a task reads from the outputs for one sample, and the tokens that they refer to."""

    values: Array
    sample: Sample
    tokens: Encoding | None = None
    independent: bool = False  # each value says yes or no to a label of its own
    # Only for a model without a task: its outputs, and where each one's numbers end among `values`.
    outputs: Tensors | None = None
    ends: tuple[int, ...] = ()


Comparison = Callable[[Sequence[Answer], Sequence[Answer]], float]  # of the original's answers, and another model's


@dataclass(frozen=True)
class Metric:
    """How close a model's answers are to the original's, from 0 to 1."""

    name: str
    agreement: Comparison
    least: float  # the usual budget
    in_words: str  # for the verdict; a template with {value}, {samples} and their product, {count}
    counts_samples: bool = False  # agreement is the share of samples whose answer is the same
    divergence: Comparison | None = None
    # Each class that the original gives, as often as it does, and whether the other model gives it there too.
    classes: Callable[[Sequence[Answer], Sequence[Answer]], Iterable[tuple[object, bool]]] | None = None
    class_names: Mapping[object, str] = field(default_factory=dict)  # of all the classes that `classes` can give

    def budget(self, samples: int, leeway: float = 1, given: float | None = None) -> float:
        """The user's, or else `least` with `leeway` times its disagreement and room for chance among few samples."""
        share = (1 - self.least) * leeway
        chance = _ONE_SIDED_95 * math.sqrt(share * (1 - share) / samples) if self.counts_samples else 0
        return round(max(1 - share - chance, 0), 3) if given is None else given
