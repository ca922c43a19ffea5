"""What a task provides."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from tokenizers import Encoding

from onnxpress.graph.tensors import Array
from onnxpress.results import Prediction
from onnxpress.samples.sample import Kind, Sample

Tensors = Mapping[str, Array]  # by input or output name

_ONE_SIDED_95 = 1.645  # standard deviations


@dataclass(frozen=True)
class Answer:
    """The numbers that a user reads from the outputs for one sample, and the tokens that they refer to."""

    values: Array
    sample: Sample
    tokens: Encoding | None = None
    independent: bool = False  # each value says yes or no to a label of its own
    # Only for a model without a task: its outputs, and where each one's numbers end among `values`.
    outputs: Tensors | None = None
    ends: tuple[int, ...] = ()


@dataclass(frozen=True)
class Vocabulary:
    """The names behind the numbers."""

    labels: tuple[str, ...] = ()
    independent: bool = False  # several labels may hold at once
    mask_id: int = -1
    temperature: float | None = None  # a ranker's score is sigmoid(logit / temperature), and not the logit
    word: Callable[[int], str] = str
    text: Callable[[Sequence[int]], str] = str  # what a run of ids spells


def has_independent_labels(config: Mapping[str, Any]) -> bool:
    """By a model's config.json."""
    return config.get("problem_type") == "multi_label_classification"


@dataclass(frozen=True)
class Scorer:
    """How answers are marked against the data's own labels."""

    measure: str
    # The samples to run, in place of the data's; none if the data has no labels for this.
    questions: Callable[[Sequence[Sample]], list[Sample]]
    # One row for each independent unit (a sample, a query), so that rows can be resampled for an interval.
    tally: Callable[[Sequence[Answer], Vocabulary], Array]
    total: Callable[[Array], float]


@dataclass(frozen=True)
class Usage:
    """How a model card shows the task, in source code."""

    arguments: str  # to a loaded model
    field: str  # of a prediction
    tokenizer_arguments: str | None = None  # for running it with a tokenizer and no onnxpress
    browser_arguments: str | None = None  # to Transformers.js


@dataclass(frozen=True)
class Task:
    name: str
    kind: Kind
    auto_class: str  # the Transformers class that loads it
    outputs: tuple[str, ...]
    # From one row of the outputs. Token-level outputs come without their padding.
    read: Callable[[Tensors, Encoding | None, Vocabulary], Array]
    predict: Callable[[Answer, Vocabulary], Prediction]
    measure: str
    agreement: Callable[[Sequence[Answer], Sequence[Answer]], float]
    budget: float
    usage: Usage
    heads: tuple[str, ...] = ()  # how the names of its classes in Transformers end
    scorer: Scorer | None = None
    has_labels: bool = False
    embeds: bool = False  # its answer is a vector
    token_outputs: tuple[str, ...] = ()
    takes_pairs: bool = True
    needs_mask_token: bool = False
    divergence: Callable[[Sequence[Answer], Sequence[Answer]], float] | None = None
    generates: bool = False  # it is run a token at a time, with a cache
    takes_candidates: bool = False  # its labels are inputs, and so can be chosen at each call
    counts_samples: bool = False  # agreement is the share of samples whose answer is the same

    def default_budget(self, samples: int, leeway: float = 1) -> float:
        """`budget` with `leeway` times its disagreement, and with room for chance where few samples are counted."""
        share = (1 - self.budget) * leeway
        chance = _ONE_SIDED_95 * math.sqrt(share * (1 - share) / samples) if self.counts_samples else 0
        return round(max(1 - share - chance, 0), 3)
