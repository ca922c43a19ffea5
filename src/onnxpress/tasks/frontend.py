"""All that stands between raw samples and a graph: a feeder makes the batches, and the task reads the outputs."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence

import numpy as np
from tokenizers import Encoding

from onnxpress.errors import OnnxpressError
from onnxpress.results import Prediction
from onnxpress.samples.sample import Kind, Sample
from onnxpress.tasks.encoding.image import ImageEncoder
from onnxpress.tasks.encoding.text import TextEncoder
from onnxpress.tasks.feeding.arrays import ArrayFeeder
from onnxpress.tasks.feeding.feeder import Batch, Feeder
from onnxpress.tasks.feeding.images import ImageFeeder
from onnxpress.tasks.feeding.texts import TextFeeder
from onnxpress.tasks.padding import Paddings
from onnxpress.tasks.task import Answer, Task, Tensors, Vocabulary

Runner = Callable[[Tensors], Tensors]
Encoder = Feeder | TextEncoder | ImageEncoder | None  # a bare encoder gets its usual feeder, and None is for arrays


class Frontend:
    def __init__(
        self,
        task: Task,
        encoder: Encoder = None,
        labels: Sequence[str] = (),
        independent_labels: bool = False,
        paddings: Paddings | None = None,
    ) -> None:
        self.task, self.encoder, self.feeder = task, encoder, _feeder(task, encoder, paddings)
        self.paddings = paddings
        self.vocabulary = self.feeder.with_words(Vocabulary(tuple(labels), independent_labels))

    def batches(self, samples: Sequence[Sample], size: int = 32) -> Iterator[Batch]:
        return self.feeder.batches(samples, size)

    def answers(self, run: Runner, samples: Sequence[Sample], batch_size: int = 32) -> list[Answer]:
        found: dict[int, Answer] = {}
        for batch in self.batches(samples, batch_size):
            outputs = run(batch.feed)
            for row, (index, tokens) in enumerate(zip(batch.indices, batch.tokens, strict=True)):
                own = self.feeder.row(batch, outputs, row)
                found[index] = self._answer(samples[index], tokens, own)
                if self.task.kind is Kind.FEED:  # without a task, the outputs themselves are the prediction
                    ends = tuple(itertools.accumulate(array.size for array in own.values()))
                    found[index] = dataclasses.replace(found[index], outputs=outputs, ends=ends)
        return [found[index] for index in range(len(samples))]

    def predict(self, run: Runner, samples: Sequence[Sample], batch_size: int) -> list[Prediction]:
        for sample in samples:
            self.feeder.refuse_unsuited(sample)
        return [
            dataclasses.replace(self.task.predict(answer, self.vocabulary), truncated=self._is_truncated(answer))
            for answer in self.answers(run, samples, batch_size)
        ]

    def count_truncated(self, samples: Sequence[Sample]) -> int:
        return sum(map(self.feeder.is_truncated, samples))

    def _is_truncated(self, answer: Answer) -> bool:
        return self.feeder.is_truncated(answer.sample) if answer.tokens is None else bool(answer.tokens.overflowing)

    def _answer(self, sample: Sample, tokens: Encoding | None, outputs: Tensors) -> Answer:
        try:
            values = np.array(self.task.read(outputs, tokens, self.vocabulary), np.float32)
        except KeyError as missing:
            raise OnnxpressError(
                f"{self.task.name} needs an output called {missing}, and the model has {', '.join(outputs)}. "
                "Choose another --task."
            ) from None
        return Answer(values, sample, tokens, independent=self.vocabulary.independent or values.shape == (1,))


def _feeder(task: Task, encoder: Encoder, paddings: Paddings | None) -> Feeder:
    if isinstance(encoder, TextEncoder):
        return TextFeeder(task, encoder)
    if isinstance(encoder, ImageEncoder):
        return ImageFeeder(encoder)
    return encoder or ArrayFeeder(paddings)
