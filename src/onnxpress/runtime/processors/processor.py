"""A task, and the base class of the processors that run one. The two types refer to each other.

A processor makes samples into batches and runs a model on them. Its task says how the outputs are read and compared.
"""

from __future__ import annotations

import abc
import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
from tokenizers import Encoding

from onnxpress.answer_kinds import VECTOR, AnswerKind
from onnxpress.arguments import flag_of
from onnxpress.call import BATCH_SIZE, OPTIONS, Call, Feature
from onnxpress.errors import OnnxpressError
from onnxpress.results import Prediction
from onnxpress.runtime.answer import Answer, Metric
from onnxpress.runtime.padding import Paddings
from onnxpress.runtime.processors.model_files import ModelFiles
from onnxpress.runtime.sample import Columns, Kind, Sample
from onnxpress.runtime.tensors import Array, OpenFile, Runner, Tensors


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
    answer: AnswerKind  # the field of a prediction that holds the task's answer
    metric: Metric
    regression: Metric | None = None  # in place of `metric`, for a head that predicts values and not classes
    # For tasks that are worth pruning: what a pruned model is held to, since its errors are not spread evenly.
    pruned_metric: Callable[[Processor], Metric] | None = None
    scorer: Scorer | None = None
    usage: Usage
    # What `predict` decides from the bundle's files, as plain data for the demo page.
    decisions: Callable[[Any], Mapping[str, object]] = lambda processor: {}
    has_labels: bool = False  # config.json names its classes, and --labels renames them
    takes_any_graph: bool = False  # an .onnx file or a module can serve, and not only a checkpoint

    @property
    def reads_offsets(self) -> bool:
        """Whether its answers lie at single tokens, whose places in the text count from its start."""
        return set(self.outputs) <= set(self.token_outputs) and bool(self.outputs)

    @property
    def pools(self) -> bool:
        """Whether it pools tokens or patches into one vector."""
        return self.answer is VECTOR

    @property
    def kind(self) -> Kind:
        return self.columns.kind


@dataclass(frozen=True)
class Batch:
    indices: Sequence[int]  # of its samples, among those asked for
    feed: Tensors
    tokens: Sequence[Encoding | None]


class Processor(abc.ABC):
    """Made from a folder by `runtime.bundle.open_processor`, for the builder and for `load` alike."""

    features: ClassVar[tuple[Feature, ...]] = ()  # these decide which of a call's options it takes
    generates: ClassVar[bool] = False  # its model is run a token at a time, with a cache
    paddings: Paddings | None = None  # the inputs that mark padding, if their names do not tell
    why_keep_padding = ""  # if answers are read at padded positions
    pads_rows = True  # texts of different lengths may share a batch
    _metric: Metric | None = None

    def __init__(self, task: Task, files: ModelFiles) -> None:
        self.task, self.text_settings, self.config = task, files.text, files.json("config.json")
        named = self.config.get("id2label") or {}
        self.labels = tuple(str(named.get(str(index), f"LABEL_{index}")) for index in range(len(named)))
        self.is_multi_label = self.config.get("problem_type") == "multi_label_classification"
        self.settings = files.answers

    @property
    def is_regression(self) -> bool:
        return self.task.regression is not None and self.settings.activation == "identity"

    @property
    def metric(self) -> Metric:
        return self._metric or (
            self.task.regression if self.task.regression and self.is_regression else self.task.metric
        )

    def for_pruning(self) -> Self:
        """A copy whose metric is the one that a pruned model is held to."""
        judging = copy.copy(self)
        judging._metric = self.task.pruned_metric(self) if self.task.pruned_metric else None
        return judging

    def without_padding(self) -> Self:
        """A copy that runs each text by itself."""
        alone = copy.copy(self)
        alone.pads_rows = False
        return alone

    def open(self, path: Path, open_file: OpenFile) -> Runner:
        """The model whose main file is `path`. `open_file` chooses the engine."""
        return open_file(path)

    def __call__(self, run: Runner, inputs: object, call: Call) -> list[Prediction]:
        self.refuse_idle_options(call)
        return self.predict(run, [self.sample(item, call) for item in self.items(inputs, call)], call)

    def refuse_idle_options(self, call: Call) -> None:
        for name in call.given():
            if (feature := OPTIONS[name].feature) is not None and feature not in self.features:
                raise OnnxpressError(f"{self.task.name} {feature.value}. Leave out {flag_of(name)}.")

    def items(self, inputs: object, call: Call) -> Iterable[object]:
        return inputs if isinstance(inputs, Iterable) and not self.is_one_input(inputs, call) else [inputs]

    def predict(self, run: Runner, samples: Sequence[Sample], call: Call) -> list[Prediction]:
        return [self._prediction(answer) for answer in self.answers(run, samples, call.batch_size)]

    def answers(self, run: Runner, samples: Sequence[Sample], batch_size: int = BATCH_SIZE) -> list[Answer]:
        found: dict[int, Answer] = {}
        for batch in self.batches(samples, batch_size):
            outputs = run(batch.feed)
            found |= {
                index: self.answer(samples[index], batch, outputs, row) for row, index in enumerate(batch.indices)
            }
        return [found[index] for index in range(len(samples))]

    def answer(self, sample: Sample, batch: Batch, outputs: Tensors, row: int) -> Answer:
        try:
            values = np.array(self.task.read(self.row(batch, outputs, row)), np.float32)
        except KeyError as missing:
            raise OnnxpressError(
                f"{self.task.name} needs an output called {missing}, and the model has {', '.join(outputs)}. "
                "Choose another --task."
            ) from None
        return Answer(values, sample, batch.tokens[row], self.is_multi_label or values.shape == (1,))

    def _prediction(self, answer: Answer) -> Prediction:
        prediction = self.task.predict(answer, self)
        was_cut = self.is_truncated(answer.sample) if answer.tokens is None else answer.tokens.overflowing
        return dataclasses.replace(prediction, truncated=True) if was_cut else prediction

    # What each kind of input provides:

    @abc.abstractmethod
    def sample(self, item: object, call: Call) -> Sample:
        """One of a caller's inputs. Raises OnnxpressError if the task has no answer for it."""

    @abc.abstractmethod
    def batches(self, samples: Sequence[Sample], size: int = BATCH_SIZE) -> Iterator[Batch]:
        """Each sample once, in any order, with at most `size` in a batch."""

    def is_one_input(self, inputs: object, call: Call) -> bool:
        """Whether something that can be iterated is one input all the same."""
        return isinstance(inputs, str | bytes | Mapping)

    def row(self, batch: Batch, outputs: Tensors, row: int) -> Tensors:
        """One sample's part of the outputs, without padding."""
        return {name: array[row] for name, array in outputs.items()}

    def decode(self, ids: Sequence[int]) -> str:
        """The text that some of the model's output ids spell."""
        raise NotImplementedError(f"{self.task.name} gives no text")

    def is_truncated(self, sample: Sample) -> bool:
        return False

    def token_count(self, sample: Sample) -> int:
        """Of its text, or 0 if it has none."""
        return 0

    # What the builder asks, to make its samples and trials suit the task:

    def suited(self, sample: Sample) -> Sample:
        """Any sample of the right kind, as a test of this task."""
        return sample

    def for_calibration(self, sample: Sample, number: int) -> Sample:
        """The `number`th calibration sample, varied in whatever all the samples would otherwise share."""
        return sample

    def trial_feeds(self) -> Mapping[str, Tensors]:
        """Named inputs at unseen shapes, for a graph to which random values in such shapes would mean nothing."""
        return {}

    def _refusal(self, item: object, wanted: str) -> OnnxpressError:
        return OnnxpressError(f"{self.task.name} takes {wanted}, but was given one {type(item).__name__} alone.")


def by_length(lengths: Sequence[int], size: int, most: int) -> Iterator[list[int]]:
    """Indices in groups of like length, so that little is padded: `most` bounds a group's length with its padding."""
    waiting = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    start = 0
    while start < len(waiting):
        count = max(1, min(size, most // max(lengths[waiting[start]], 1)))
        yield waiting[start : start + count]
        start += count
