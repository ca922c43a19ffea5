"""What `Frontend` asks of each kind of input. Only `batches` has no default."""

from __future__ import annotations

import abc
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from tokenizers import Encoding

from onnxpress.samples.sample import Sample
from onnxpress.tasks.encoding.text import TextSettings
from onnxpress.tasks.task import Tensors, Vocabulary


@dataclass(frozen=True)
class Batch:
    indices: Sequence[int]  # of its samples, among those asked for
    feed: Tensors
    tokens: Sequence[Encoding | None]


class Feeder(abc.ABC):
    text_settings: TextSettings | None = None  # for the manifest, if a tokenizer needs them

    @abc.abstractmethod
    def batches(self, samples: Sequence[Sample], size: int) -> Iterator[Batch]:
        """Each sample once, in any order, with at most `size` in a batch."""

    def row(self, batch: Batch, outputs: Tensors, row: int) -> Tensors:
        """One sample's part of the outputs, without padding."""
        return {name: array[row] for name, array in outputs.items()}

    def with_words(self, vocabulary: Vocabulary) -> Vocabulary:
        """`vocabulary` with what a tokenizer knows."""
        return vocabulary

    def is_truncated(self, sample: Sample) -> bool:
        return False

    def suited(self, sample: Sample) -> Sample:
        """Any sample of the right kind, as a test of this task."""
        return sample

    def refuse_unsuited(self, sample: Sample) -> None:  # noqa: B027 (most tasks answer any sample)
        """Raise if the task has no answer for what a user gave."""

    def for_calibration(self, sample: Sample, number: int) -> Sample:
        """The `number`th calibration sample, varied in whatever all the samples would otherwise share."""
        return sample

    def trial_feeds(self) -> Mapping[str, Tensors]:
        """Named inputs at unseen shapes, for a graph to which random values in such shapes would mean nothing."""
        return {}


def by_length(lengths: Sequence[int], size: int, most: int) -> Iterator[list[int]]:
    """Indices in groups of like length, so that little is padded: `most` bounds a group's length with its padding."""
    waiting = sorted(range(len(lengths)), key=lambda index: -lengths[index])
    start = 0
    while start < len(waiting):
        count = max(1, min(size, most // max(lengths[waiting[start]], 1)))
        yield waiting[start : start + count]
        start += count
