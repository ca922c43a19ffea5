"""Let a model write: for a user, or to give samples a continuation on which two models can be compared."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Iterator, Sequence

from onnxpress.graph.decoder_ports import DECODER_IDS
from onnxpress.results import Prediction
from onnxpress.samples.sample import Sample
from onnxpress.tasks.feeding.feeder import Batch
from onnxpress.tasks.generation.feeders import GeneratingFeeder
from onnxpress.tasks.generation.generator import Generator
from onnxpress.tasks.generation.greedy import greedy

OnText = Callable[[int, str], None]  # called with an input's number, and the next piece of its text
_BATCH_SIZE = 32
_UNFINISHED = "\ufffd"  # what the first bytes of a character decode to, until the rest have come


def continued(feeder: GeneratingFeeder, model: Generator, samples: Sequence[Sample], tokens: int) -> list[Sample]:
    results = list(samples)
    for batch in feeder.batches(samples, _BATCH_SIZE):
        *_, rows = _growing(feeder, model, batch, tokens)
        for index, row in zip(batch.indices, rows, strict=True):
            results[index] = dataclasses.replace(samples[index], continuation=tuple(row))
    return results


def write(
    feeder: GeneratingFeeder,
    model: Generator,
    samples: Sequence[Sample],
    tokens: int,
    batch_size: int,
    on_text: OnText | None,
) -> list[Prediction]:
    """With `on_text`, the samples are taken one at a time and in order."""
    for sample in samples:
        feeder.refuse_unsuited(sample)
    texts = [""] * len(samples)
    if on_text is None:
        for batch in _with_room(feeder, samples, batch_size, tokens):
            *_, rows = _growing(feeder, model, batch, tokens)
            for index, row in zip(batch.indices, rows, strict=True):
                texts[index] = feeder.spelled(row)
    else:
        for index, sample in enumerate(samples):
            for piece in _pieces(feeder, _growing(feeder, model, next(feeder.batches([sample], 1)), tokens)):
                texts[index] += piece
                on_text(index, piece)
    return [Prediction(text=text, truncated=feeder.is_truncated(s)) for text, s in zip(texts, samples, strict=True)]


def _with_room(feeder: GeneratingFeeder, samples: Sequence[Sample], size: int, tokens: int) -> Iterator[Batch]:
    """A batch stops when its longest row reaches the model's limit, so where that may happen each row goes alone."""
    for batch in feeder.batches(samples, size):
        if feeder.room(batch.feed) >= tokens or DECODER_IDS in batch.feed:
            yield batch
        else:
            yield from (dataclasses.replace(next(feeder.batches([samples[i]], 1)), indices=[i]) for i in batch.indices)


def _growing(feeder: GeneratingFeeder, model: Generator, batch: Batch, tokens: int) -> Iterator[list[list[int]]]:
    most = min(len(feeder.rules.opening) + tokens, feeder.room(batch.feed))
    return greedy(model.steps(batch.feed), feeder.rules, max(most, 1))


def _pieces(feeder: GeneratingFeeder, growing: Iterator[list[list[int]]]) -> Iterator[str]:
    given, text = 0, ""
    for (row,) in growing:
        text = feeder.spelled(row)
        if len(sure := text.rstrip(_UNFINISHED)) > given:
            yield sure[given:]
            given = len(sure)
    yield text[given:]
