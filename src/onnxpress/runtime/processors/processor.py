"""`Task`, and `Processor`, the base class that runs a task. They share a module because they refer to each other.

A processor makes samples into batches and runs a model on them. Its task says how the outputs are read and compared.
"""

from __future__ import annotations

import abc
import copy
import dataclasses
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from operator import itemgetter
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
from onnxpress.runtime.vectors import shaped


@dataclass(frozen=True)
class Scorer:
    """A metric that scores answers against the data's ground-truth labels."""

    measure: str
    # Makes the samples to run from the data's samples. The result is empty if the data lacks the labels.
    questions: Callable[[Sequence[Sample]], list[Sample]]
    # One row for each independent unit (a sample, a query), so that rows can be resampled for an interval.
    tally: Callable[[Sequence[Answer], Processor], Array]
    total: Callable[[Array], float]


@dataclass(frozen=True)
class Usage:
    """The source code of the example arguments that a model card shows for a task."""

    arguments: str  # to a loaded model
    tokenizer_arguments: str | None = None  # for running it with a tokenizer and no onnxpress
    browser_arguments: str | None = None  # to Transformers.js


@dataclass(frozen=True, kw_only=True)
class Task:
    name: str  # as the Hub's pipelines are named
    hub_name: str | None = None  # the nearest Hub pipeline, if `name` is not one
    processor: type[Processor]
    columns: Columns
    outputs: tuple[str, ...] = ("logits",)
    token_outputs: tuple[str, ...] = ()  # the outputs that have a value for each token
    # Computes one sample's answer from its outputs, whose padding has been removed.
    read: Callable[[Tensors], Array] = itemgetter("logits")
    predict: Callable[[Answer, Processor], Prediction]
    answer: AnswerKind  # the field of a prediction that holds the task's answer
    metric: Metric
    regression: Metric | None = None  # in place of `metric`, for a head that predicts values and not classes
    # For tasks that are worth pruning: the metric for a pruned model, whose errors are not spread evenly.
    pruned_metric: Callable[[Processor], Metric] | None = None
    scorer: Scorer | None = None
    usage: Usage
    features: tuple[Feature, ...] = ()  # in addition to the features of its processor class
    # The postprocessing settings that `predict` derives from the bundle, as plain data for the demo page.
    decisions: Callable[[Any], Mapping[str, object]] = lambda processor: {}
    has_labels: bool = False  # config.json names its classes, and --labels renames them
    takes_any_graph: bool = False  # it can be built from an .onnx file or a module, and not only a checkpoint

    @property
    def reads_offsets(self) -> bool:
        """Whether every output is per token, so that answers depend on token offsets from the start of the text."""
        return set(self.outputs) <= set(self.token_outputs) and bool(self.outputs)

    @property
    def pools(self) -> bool:
        """Whether the task pools tokens or patches into one embedding vector."""
        return self.answer is VECTOR

    @property
    def kind(self) -> Kind:
        return self.columns.kind


@dataclass(frozen=True)
class Batch:
    indices: Sequence[int]  # each row's index in the list of samples that was batched
    feed: Tensors
    tokens: Sequence[Encoding | None]


class Processor(abc.ABC):
    """Pre- and postprocessing for one task. The builder and `load` both get theirs from `Bundle.processor`."""

    features: ClassVar[tuple[Feature, ...]] = ()  # these decide which of a call's options it takes
    generates: ClassVar[bool] = False  # its model is run a token at a time, with a cache
    paddings: Paddings | None = None  # the inputs that mark padding, if their names do not tell
    why_keep_padding = ""  # the reason, if answers are read at padded positions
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

    @property
    def all_features(self) -> tuple[Feature, ...]:
        return (*self.features, *self.task.features)

    def for_pruning(self) -> Self:
        """Return a copy that uses the task's metric for pruned models."""
        judging = copy.copy(self)
        judging._metric = self.task.pruned_metric(self) if self.task.pruned_metric else None
        return judging

    def without_padding(self) -> Self:
        """Return a copy that runs each text by itself, so that nothing is padded."""
        alone = copy.copy(self)
        alone.pads_rows = False
        return alone

    def open(self, path: Path, open_file: OpenFile) -> Runner:
        """Open the model whose main file is `path`. `open_file` chooses the engine."""
        return open_file(path)

    def __call__(self, run: Runner, inputs: object, call: Call) -> list[Prediction]:
        self.refuse_idle_options(call)
        return self.marked_predictions(run, [self.sample(item, call) for item in self.items(inputs, call)], call)

    def refuse_idle_options(self, call: Call) -> None:
        for name in call.given():
            if (feature := OPTIONS[name].feature) is not None and feature not in self.all_features:
                raise OnnxpressError(f"{self.task.name} {feature.value}. Leave out {flag_of(name)}.")

    def items(self, inputs: object, call: Call) -> Iterable[object]:
        return inputs if isinstance(inputs, Iterable) and not self.is_one_input(inputs, call) else [inputs]

    def marked_predictions(self, run: Runner, samples: Sequence[Sample], call: Call) -> list[Prediction]:
        """Predict, and mark each input that a trimmed vocabulary may have tokenized differently."""
        predictions = self.predict(run, samples, call)
        if self.text_settings is None or self.text_settings.alphabet is None:
            return predictions
        pairs = zip(samples, predictions, strict=True)
        return [dataclasses.replace(item, other_alphabet=self.has_other_alphabet(sample)) for sample, item in pairs]

    def predict(self, run: Runner, samples: Sequence[Sample], call: Call) -> list[Prediction]:
        return [self._prediction(answer) for answer in self.shaped_answers(run, samples, call)]

    def shaped_answers(self, run: Runner, samples: Sequence[Sample], call: Call) -> list[Answer]:
        """Return the answers, with an embedder's vectors shortened and normalized as the call asks."""
        answers = self.answers(run, samples, call.batch_size)
        if call.dimensions is None and not call.normalize:
            return answers
        return [dataclasses.replace(answer, values=shaped(answer.values, call)) for answer in answers]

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

    # The methods that a subclass implements for its kind of input:

    @abc.abstractmethod
    def sample(self, item: object, call: Call) -> Sample:
        """Convert one of a caller's inputs to a sample. Raises OnnxpressError if the task cannot take it."""

    @abc.abstractmethod
    def batches(self, samples: Sequence[Sample], size: int = BATCH_SIZE) -> Iterator[Batch]:
        """Yield batches of at most `size` that cover each sample once, in any order."""

    def is_one_input(self, inputs: object, call: Call) -> bool:
        """Whether an iterable, such as a string, is a single input and not a collection of inputs."""
        return isinstance(inputs, str | bytes | Mapping)

    def row(self, batch: Batch, outputs: Tensors, row: int) -> Tensors:
        """Return one sample's slice of the batch's outputs, without padding."""
        return {name: array[row] for name, array in outputs.items()}

    def decode(self, ids: Sequence[int]) -> str:
        """Decode the model's output token ids to text."""
        raise NotImplementedError(f"{self.task.name} gives no text")

    def is_truncated(self, sample: Sample) -> bool:
        return False

    def has_other_alphabet(self, sample: Sample) -> bool:
        return False

    def token_count(self, sample: Sample) -> int:
        """Return the number of input tokens in a sample, or 0 if the input is not text."""
        return 0

    # The methods that the builder calls, to adapt its samples and test inputs to the task:

    def suited(self, sample: Sample) -> Sample:
        """Adapt a generic sample so that it tests this task, for example by masking a word."""
        return sample

    def for_calibration(self, sample: Sample, number: int) -> Sample:
        """Vary a setting that all calibration samples would share, such as the candidates, by the sample's `number`."""
        return sample

    def trial_feeds(self) -> Mapping[str, Tensors]:
        """Return named test inputs of varied shapes, for a graph on which random values would be meaningless."""
        return {}

    def _refusal(self, item: object, wanted: str) -> OnnxpressError:
        return OnnxpressError(f"{self.task.name} takes {wanted}, but was given one {type(item).__name__} alone.")


def by_length(lengths: Sequence[int], size: int, most: int) -> Iterator[list[int]]:
    """Group indices by similar length, to minimize padding. A group has up to `size` rows and `most` padded tokens."""
    waiting = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    start = 0
    while start < len(waiting):
        count = max(1, min(size, most // max(lengths[waiting[start]], 1)))
        yield waiting[start : start + count]
        start += count
