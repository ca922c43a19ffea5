"""`Answer` holds a model's numeric result for one sample, and `Metric` compares two models' answers."""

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
    independent: bool = False  # each value is the logit of a separate yes/no label, as in multi-label classification
    # Only for a model without a task: its raw outputs, and the end offset of each one in `values`.
    outputs: Tensors | None = None
    ends: tuple[int, ...] = ()


Comparison = Callable[[Sequence[Answer], Sequence[Answer]], float]  # takes the original's answers, then another's


@dataclass(frozen=True)
class Metric:
    """A measure of how close a model's answers are to the original model's, from 0 to 1."""

    name: str
    agreement: Comparison
    least: float  # the default minimum agreement
    in_words: str  # for the verdict; a template with {value}, {samples} and their product, {count}
    counts_samples: bool = False  # agreement is the share of samples whose answer is the same
    divergence: Comparison | None = None
    # Gives (class, whether the other model predicts it too) for each prediction of the original.
    classes: Callable[[Sequence[Answer], Sequence[Answer]], Iterable[tuple[object, bool]]] | None = None
    class_names: Mapping[object, str] = field(default_factory=dict)  # of all the classes that `classes` can give

    def budget(self, samples: int, leeway: float = 1, given: float | None = None) -> float:
        """Return the minimum agreement: `given`, or `least` loosened by `leeway` and a margin for sampling error."""
        share = (1 - self.least) * leeway
        chance = _ONE_SIDED_95 * math.sqrt(share * (1 - share) / samples) if self.counts_samples else 0
        return round(max(1 - share - chance, 0), 3) if given is None else given
