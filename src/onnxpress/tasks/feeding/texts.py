"""Texts and pairs of texts."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

from tokenizers import Encoding

from onnxpress.errors import OnnxpressError
from onnxpress.samples.sample import Sample
from onnxpress.tasks.encoding.text import TextEncoder
from onnxpress.tasks.feeding.feeder import Batch, Feeder, by_length
from onnxpress.tasks.task import Task, Tensors, Vocabulary

MAX_TOKENS = 2048  # in one batch, padding included


class TextFeeder(Feeder):
    def __init__(self, task: Task, encoder: TextEncoder) -> None:
        self.task, self.encoder, self.text_settings = task, encoder, encoder.settings
        self._mask = encoder.settings.mask_token or ""
        found = encoder.token_to_id(self._mask) if task.needs_mask_token else None
        self._mask_id: int = -1 if found is None else found
        if task.needs_mask_token and self._mask_id < 0:
            raise OnnxpressError(
                "The model's tokenizer_config.json names no mask token. Add it, or choose another --task."
            )

    def tokenize(self, sample: Sample) -> Encoding:
        return self.encoder.tokenize(sample.text or "", sample.text_pair if self.task.takes_pairs else None)

    def batches(self, samples: Sequence[Sample], size: int) -> Iterator[Batch]:
        tokens = [self.tokenize(sample) for sample in samples]
        for indices in by_length(list(map(len, tokens)), size, MAX_TOKENS):
            rows = [tokens[index] for index in indices]
            yield Batch(indices, self.encoder.pad(rows), rows)

    def row(self, batch: Batch, outputs: Tensors, row: int) -> Tensors:
        real = batch.feed["attention_mask"][row] == 1
        return {
            name: array[row][real] if name in self.task.token_outputs else array[row] for name, array in outputs.items()
        }

    def with_words(self, vocabulary: Vocabulary) -> Vocabulary:
        def word(index: int) -> str:
            return str(self.encoder.decode([index], skip_special_tokens=False)).strip()

        return dataclasses.replace(
            vocabulary, mask_id=self._mask_id, word=word, temperature=self.encoder.settings.score_temperature
        )

    def is_truncated(self, sample: Sample) -> bool:
        return bool(self.tokenize(sample).overflowing)

    def suited(self, sample: Sample) -> Sample:
        """For fill-mask, with a word near its middle masked."""
        if not self.task.needs_mask_token:
            return sample
        tokens, text = self.tokenize(sample), sample.text or ""
        if self._mask_id in tokens.ids:
            return sample
        start, end = tokens.offsets[len(tokens) // 2]
        return dataclasses.replace(sample, text=f"{text[:start]}{self._mask}{text[end:]}")

    def refuse_unsuited(self, sample: Sample) -> None:
        if self.task.needs_mask_token and self.tokenize(sample).ids.count(self._mask_id) != 1:
            raise OnnxpressError(f"Each text must hold {self._mask} exactly once, within the model's maximum length.")
