"""What a task provides: its processor, its columns, and how its answers are read and compared."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

from onnxpress.results import Prediction
from onnxpress.runtime.processors.processor import Answer, Processor
from onnxpress.runtime.sample import Columns, Kind, Sample
from onnxpress.runtime.tensors import Array, Tensors

_ONE_SIDED_95 = 1.645  # standard deviations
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


@dataclass(frozen=True)
class Scorer:
    """How answers are scored against the data's own labels."""

    measure: str
    # The samples to run, in place of the data's; none if the data has no labels for this.
    questions: Callable[[Sequence[Sample]], list[Sample]]
    # One row for each independent unit (a sample, a query), so that rows can be resampled for an interval.
    tally: Callable[[Sequence[Answer], Processor], Array]
    total: Callable[[Array], float]


@dataclass(frozen=True)
class Usage:
    """How a model card shows the task, in source code."""

    arguments: str  # to a loaded model
    field: str  # of a prediction
    tokenizer_arguments: str | None = None  # for running it with a tokenizer and no onnxpress
    browser_arguments: str | None = None  # to Transformers.js


def _logits(outputs: Tensors) -> Array:
    return outputs["logits"]


@dataclass(frozen=True, kw_only=True)
class Task:
    name: str  # as the Hub's pipelines are named
    hub_name: str | None = None  # the nearest of those, if none is this task
    processor: type[Processor]
    columns: Columns
    outputs: tuple[str, ...] = ("logits",)
    token_outputs: tuple[str, ...] = ()  # those with a value for each token
    read: Callable[[Tensors], Array] = _logits  # one sample's answer, from its outputs without their padding
    predict: Callable[[Answer, Processor], Prediction]
    metric: Metric
    regression: Metric | None = None  # in place of `metric`, for a head that predicts values and not classes
    # For tasks that are worth pruning: what a pruned model is held to, since its errors are not spread evenly.
    pruned_metric: Callable[[Processor], Metric] | None = None
    scorer: Scorer | None = None
    usage: Usage

    @property
    def reads_offsets(self) -> bool:
        """Whether its answers lie at single tokens, whose places in the text count from its start."""
        return set(self.outputs) <= set(self.token_outputs) and bool(self.outputs)

    @property
    def kind(self) -> Kind:
        return self.columns.kind
