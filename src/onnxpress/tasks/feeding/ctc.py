"""Recordings for a model that names a token, or a blank, for each short frame of sound."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from onnxpress.tasks.encoding.audio import AudioEncoder
from onnxpress.tasks.encoding.text import parse_tokenizer
from onnxpress.tasks.feeding.feeder import Batch
from onnxpress.tasks.feeding.recordings import AudioFeeder
from onnxpress.tasks.task import Tensors, Vocabulary


class CtcFeeder(AudioFeeder):
    """The tokenizer's decoder merges repeats and drops blanks. `config` is the model's config.json."""

    def __init__(self, encoder: AudioEncoder, tokenizer_json: str, config: Mapping[str, Any]) -> None:
        super().__init__(encoder)
        self._tokenizer = parse_tokenizer(tokenizer_json)
        self._convolutions = list(zip(config.get("conv_kernel", ()), config.get("conv_stride", ()), strict=True))

    def row(self, batch: Batch, outputs: Tensors, row: int) -> Tensors:
        mask = batch.feed.get("attention_mask")
        frames = None if mask is None else self._frames(int(mask[row].sum()))
        return {name: array[row, :frames] for name, array in outputs.items()}

    def with_words(self, vocabulary: Vocabulary) -> Vocabulary:
        return dataclasses.replace(vocabulary, text=self.text)

    def text(self, ids: Sequence[int]) -> str:
        return " ".join(self._tokenizer.decode(ids, skip_special_tokens=False).split())

    def _frames(self, length: int) -> int:
        for kernel, stride in self._convolutions:
            length = (length - kernel) // stride + 1
        return length
