"""What every processor does: it makes samples into batches, runs a model on them, and has its task read the outputs."""

from __future__ import annotations

import abc
import copy
import dataclasses
import json
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from tokenizers import Encoding

from onnxpress.errors import OnnxpressError, check_range
from onnxpress.results import Prediction
from onnxpress.runtime.padding import Paddings
from onnxpress.runtime.processors.tokenization import TextSettings, TextTokenizer
from onnxpress.runtime.sample import Sample
from onnxpress.runtime.tensors import Array, OpenFile, Runner, Tensors

if TYPE_CHECKING:
    from onnxpress.runtime.tasks.task import Metric, Task

BATCH_SIZE = 32
OnText = Callable[[int, str], None]  # called with an input's number, and the next piece of its text


@dataclass(frozen=True)
class AnswerSettings:
    """How outputs become predictions, where config.json does not say."""

    activation: str | None = None  # of a classifier's or a ranker's logits, if not the task's usual one
    reads_whole: bool = True  # long inputs go by windows or chunks, if the task can join their answers
    languages: Mapping[str, str] = field(default_factory=dict)  # a speech model's language codes, by English name
    not_followed: Sequence[str] = ()  # settings of generation_config.json
    candidates: Sequence[str] = ()  # a zero-shot classifier's default labels, where config.json names other classes
    most_active: int | None = None  # how many of a sparse embedding's weights, or of a detector's boxes, are kept


@dataclass(frozen=True)
class ModelFiles:
    """A folder's config and processor files."""

    read: Callable[[str], str]  # a file's text, by its name
    text: TextSettings | None  # from the manifest, as is the next
    answers: AnswerSettings = field(default_factory=AnswerSettings)

    def json(self, name: str) -> dict[str, Any]:
        return dict(json.loads(self.read(name)))

    def tokenizer(self) -> TextTokenizer:
        if self.text is None:
            raise ValueError("the manifest has no settings for its tokenizer")
        return TextTokenizer(self.read("tokenizer.json"), self.text)


@dataclass(frozen=True)
class Call:
    """What a caller gave besides the inputs. Each field is the keyword of that name."""

    query: str | None = None
    labels: tuple[str, ...] | None = None
    hypothesis_template: str | None = None
    multi_label: bool = False
    threshold: float | None = None
    batch_size: int = BATCH_SIZE
    prompt_name: str | None = None
    language: str | None = None
    chat: bool = False
    system: str | None = None
    chat_template_kwargs: Mapping[str, Any] | None = None
    max_new_tokens: int | None = None
    num_beams: int | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    stop: tuple[str, ...] | None = None
    seed: int | None = None
    on_text: OnText | None = None

    def __post_init__(self) -> None:
        for name, (least, most) in _RANGES.items():
            value = getattr(self, name)
            check_range(value, _flag(name), least, most)
            if isinstance(most, int) and not isinstance(value, Integral | None):
                raise OnnxpressError(f"{_flag(name)} must be a whole number, not {value!r}.")
        if len(self.stop or ()) > _MOST_STOPS or not all(isinstance(text, str) and text for text in self.stop or ()):
            raise OnnxpressError(f"--stop takes up to {_MOST_STOPS} texts, none of them empty.")


_RANGES: dict[str, tuple[float, float]] = {
    "batch_size": (1, 65536),
    "threshold": (0, 1.0),
    "max_new_tokens": (1, 10**6),
    "temperature": (0, 100.0),
    "top_k": (0, 10**7),
    "top_p": (0, 1.0),
    "min_p": (0, 1.0),
    "num_beams": (1, 32),
    "repetition_penalty": (0.01, 100.0),
    "seed": (-(2**63), 2**64),
}
_MOST_STOPS = 64
GENERATING = (
    "max_new_tokens",
    "num_beams",
    "temperature",
    "top_k",
    "top_p",
    "min_p",
    "repetition_penalty",
    "stop",
    "seed",
)
_WHY_NOT = {
    "query": "takes one input at a time",
    "labels": "has no candidates to choose among",
    **dict.fromkeys(("hypothesis_template", "multi_label"), "makes no hypotheses of labels"),
    "threshold": "finds no boxes",
    "prompt_name": "has no prompts",
    "language": "has no language to choose",
    **dict.fromkeys(("chat", "system", "chat_template_kwargs"), "holds no conversation"),
    **dict.fromkeys(GENERATING, "generates no text"),
}


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


@dataclass(frozen=True)
class Batch:
    indices: Sequence[int]  # of its samples, among those asked for
    feed: Tensors
    tokens: Sequence[Encoding | None]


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


class Processor(abc.ABC):
    """Made from a folder by `runtime.bundle.open_processor`, for the builder and for `load` alike."""

    options: ClassVar[tuple[str, ...]] = ()  # those of `_WHY_NOT` that it takes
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
        for name, why_not in _WHY_NOT.items():
            if name not in self.options and getattr(call, name) is not getattr(Call, name):
                raise OnnxpressError(f"{self.task.name} {why_not}. Leave out {_flag(name)}.")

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
