"""Read a text that is longer than the model in overlapping windows, for tasks with an answer at each token."""

from __future__ import annotations

import abc
import dataclasses
from collections.abc import Iterator, Sequence

from tokenizers import Encoding

from onnxpress.call import Call
from onnxpress.errors import OnnxpressError
from onnxpress.results import Prediction
from onnxpress.runtime.answer import Answer
from onnxpress.runtime.processors.processor import Batch
from onnxpress.runtime.processors.text import MAX_TOKENS, TextProcessor
from onnxpress.runtime.processors.tokenization import valid_text
from onnxpress.runtime.processors.truncation import Windows, window_overlap
from onnxpress.runtime.sample import Sample
from onnxpress.runtime.tensors import Runner

MAX_CHARACTERS = 1_000_000
_MOST_SPECIAL_TOKENS = 8


class WindowedProcessor(TextProcessor):
    @abc.abstractmethod
    def join(self, answers: Iterator[Answer], windows: Windows) -> Prediction:
        """Merge the windows' answers, which come in order, into one prediction."""

    def predict(self, run: Runner, samples: Sequence[Sample], call: Call) -> list[Prediction]:
        is_long = [self.settings.reads_whole and self._is_long(sample) for sample in samples]
        short = [sample for sample, long in zip(samples, is_long, strict=True) if not long]
        answered = iter(super().predict(run, short, call))
        return [
            self._by_windows(run, sample, call.batch_size) if long else next(answered)
            for sample, long in zip(samples, is_long, strict=True)
        ]

    def decisions(self) -> dict[str, object]:
        return {"most_characters": MAX_CHARACTERS, "overlap": window_overlap(self.tokenizer.settings.max_length)}

    def _is_long(self, sample: Sample) -> bool:
        texts = (sample.text or "", sample.text_pair or "")
        if (length := sum(map(len, texts))) > MAX_CHARACTERS:
            raise OnnxpressError(
                f"An input has {length:,} characters, and {self.task.name} reads at most {MAX_CHARACTERS:,}. Split it."
            )
        # A byte makes at most two tokens, itself and the mark of a space, so most texts need no tokenizing to tell.
        most = 2 * sum(len(text.encode(errors="replace")) for text in texts) + _MOST_SPECIAL_TOKENS
        return most > self.tokenizer.settings.max_length and self.is_truncated(sample)

    def _by_windows(self, run: Runner, sample: Sample, batch_size: int) -> Prediction:
        question, text = (None, sample.text) if sample.text_pair is None else (sample.text, sample.text_pair)
        windows = self.tokenizer.plain.windows(valid_text(text or ""), question and valid_text(question))
        prediction = self.join(self._answers(run, sample, windows.rows, batch_size), windows)
        return dataclasses.replace(prediction, truncated=windows.is_cut)

    def _answers(self, run: Runner, sample: Sample, windows: Sequence[Encoding], batch_size: int) -> Iterator[Answer]:
        size = max(1, min(batch_size, MAX_TOKENS // len(windows[0]))) if self.pads_rows else 1
        for first in range(0, len(windows), size):
            rows = windows[first : first + size]
            batch = Batch(range(len(rows)), self.tokenizer.pad(rows), rows)
            outputs = run(batch.feed)
            yield from (self.answer(sample, batch, outputs, row) for row in batch.indices)
