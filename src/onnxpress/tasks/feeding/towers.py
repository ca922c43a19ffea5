"""Images together with their candidate labels, for a model with a tower for each."""

from __future__ import annotations

import dataclasses
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from onnxpress.errors import OnnxpressError
from onnxpress.samples.built_in import built_in_candidates, built_in_samples
from onnxpress.samples.sample import Kind, Sample
from onnxpress.tasks.encoding.image import ImageEncoder
from onnxpress.tasks.encoding.text import TextEncoder, TextSettings
from onnxpress.tasks.feeding.feeder import Batch, Feeder
from onnxpress.tasks.feeding.images import ImageFeeder
from onnxpress.tasks.task import Tensors

PROMPT = "This is a photo of {}."  # as the Transformers pipeline has it
MAX_CANDIDATES = 1000
_CALIBRATION_CANDIDATES = 4


class TowersFeeder(Feeder):
    """A tokenizer.json that pads to a fixed length marks a model that reads its padding."""

    def __init__(
        self, tokenizer_json: str, settings: TextSettings, images: ImageEncoder, candidates: Sequence[str]
    ) -> None:
        self._texts, self._images = TextEncoder(tokenizer_json, settings), ImageFeeder(images)
        self.text_settings, self.candidates = settings, tuple(candidates)
        self._fixed_length = "Fixed" in (json.loads(tokenizer_json).get("padding") or {}).get("strategy", ())

    def batches(self, samples: Sequence[Sample], size: int) -> Iterator[Batch]:
        start = 0
        for candidates, neighbours in itertools.groupby(samples, lambda sample: sample.candidates or self.candidates):
            group, texts = list(neighbours), self.prompts(candidates)
            for batch in self._images.batches(group, size):
                yield Batch([start + index for index in batch.indices], {**texts, **batch.feed}, batch.tokens)
            start += len(group)

    def prompts(self, candidates: Sequence[str]) -> Tensors:
        settings = self._texts.settings
        padded = self._texts.pad([self._texts.tokenize(PROMPT.format(label), None) for label in candidates])
        missing = settings.max_length - padded["input_ids"].shape[1] if self._fixed_length else 0
        widths = ((0, 0), (missing, 0) if settings.pad_left else (0, missing))
        return {
            "input_ids": np.pad(padded["input_ids"], widths, constant_values=settings.pad_id),
            "attention_mask": np.pad(padded["attention_mask"], widths),
        }

    def row(self, batch: Batch, outputs: Tensors, row: int) -> Tensors:
        return {name: array[row] for name, array in outputs.items() if name != "text_embeds"}

    def is_truncated(self, sample: Sample) -> bool:
        labels = sample.candidates or self.candidates
        return any(self._texts.tokenize(PROMPT.format(label), None).overflowing for label in labels)

    def for_calibration(self, sample: Sample, number: int) -> Sample:
        """With other labels each time, or the text tower would be fitted to the few that it is judged on."""
        labels, start = built_in_candidates("calibration"), number * _CALIBRATION_CANDIDATES
        chosen = (labels[(start + step) % len(labels)] for step in range(_CALIBRATION_CANDIDATES))
        return dataclasses.replace(sample, candidates=tuple(chosen))

    def trial_feeds(self) -> Mapping[str, Tensors]:
        """Random ids would lack the end token, at which a text tower reads its answer."""
        labels, photos = built_in_candidates("calibration"), built_in_samples(Kind.IMAGE).samples
        longest = " and ".join(labels)
        cases = {
            "1 image, 1 text": (photos[:1], labels[:1]),
            "1 image, 5 texts": (photos[1:2], labels[1:6]),
            "3 images, 2 texts of which one is the longest": (photos[2:5], (labels[0], longest)),
        }
        return {
            name: {**self.prompts(texts), **next(self._images.batches(images, len(images))).feed}
            for name, (images, texts) in cases.items()
        }


def checked_candidates(labels: Sequence[str], fewest: int = 1) -> tuple[str, ...]:
    if not all(isinstance(label, str) and label.strip() for label in labels) or len(set(labels)) < len(labels):
        raise OnnxpressError("--labels has a label that is empty, given twice or not text. Name each candidate once.")
    if not fewest <= len(labels) <= MAX_CANDIDATES:
        raise OnnxpressError(
            f"--labels takes {fewest} to {MAX_CANDIDATES:,} candidates, parted by commas, not {len(labels):,}."
        )
    return tuple(labels)
