"""All that stands between raw samples and a graph: encoding, batching, and reading the outputs."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from tokenizers import Encoding

from onnxpress.errors import OnnxpressError
from onnxpress.results import Prediction
from onnxpress.samples.images import open_image
from onnxpress.samples.sample import Kind, Sample
from onnxpress.tasks.encoding.image import ImageEncoder
from onnxpress.tasks.encoding.text import TextEncoder
from onnxpress.tasks.padding import at_real_tokens
from onnxpress.tasks.task import Answer, Task, Tensors, Vocabulary

Runner = Callable[[Tensors], Tensors]

_MAX_TOKENS = 2048  # in one batch, padding included
_MAX_IMAGES = 8


@dataclass(frozen=True)
class Batch:
    indices: Sequence[int]  # of its samples, among those asked for
    feed: Tensors
    tokens: Sequence[Encoding | None]


class Frontend:
    def __init__(
        self,
        task: Task,
        encoder: TextEncoder | ImageEncoder | None = None,
        labels: Sequence[str] = (),
        independent_labels: bool = False,
    ) -> None:
        self.task, self.encoder = task, encoder
        self.vocabulary = Vocabulary(tuple(labels), independent_labels)
        if isinstance(encoder, TextEncoder):
            tokenizer, mask = encoder.tokenizer, encoder.settings.mask_token
            self.vocabulary = dataclasses.replace(
                self.vocabulary,
                mask_id=tokenizer.get_vocab().get(mask or "", -1) if task.needs_mask_token else -1,
                word=lambda index: str(tokenizer.decode([index], skip_special_tokens=False)).strip(),
            )
        if task.needs_mask_token and self.vocabulary.mask_id < 0:
            raise OnnxpressError(
                "The model's tokenizer_config.json names no mask token. Add it, or choose another --task."
            )

    def suited(self, sample: Sample) -> Sample:
        """`sample` as a test of this task: for fill-mask, with a word near its middle masked."""
        if not self.task.needs_mask_token or not isinstance(self.encoder, TextEncoder):
            return sample
        tokens, text = self._tokenize(sample), sample.text or ""
        if self.vocabulary.mask_id in tokens.ids:
            return sample
        start, end = tokens.offsets[len(tokens) // 2]
        return dataclasses.replace(sample, text=f"{text[:start]}{self.encoder.settings.mask_token}{text[end:]}")

    def batches(self, samples: Sequence[Sample], size: int = 32) -> Iterator[Batch]:
        if isinstance(self.encoder, TextEncoder):
            yield from self._text_batches(self.encoder, samples, size)
        elif isinstance(self.encoder, ImageEncoder):
            for start in range(0, len(samples), size := min(size, _MAX_IMAGES)):
                indices = range(start, min(start + size, len(samples)))
                pixels = [self.encoder.encode(open_image(samples[index].image or "")) for index in indices]
                yield Batch(indices, {"pixel_values": np.stack(pixels)}, [None] * len(indices))
        else:
            yield from (Batch([index], sample.feed or {}, [None]) for index, sample in enumerate(samples))

    def answers(self, run: Runner, samples: Sequence[Sample], batch_size: int = 32) -> list[Answer]:
        found: dict[int, Answer] = {}
        for batch in self.batches(samples, batch_size):
            outputs = run(batch.feed)
            for row, (index, tokens) in enumerate(zip(batch.indices, batch.tokens, strict=True)):
                if self.task.kind is Kind.FEED:
                    found[index] = self._array_answer(samples[index], outputs)
                else:
                    found[index] = self._answer(samples[index], tokens, self._row(outputs, batch.feed, row))
        return [found[index] for index in range(len(samples))]

    def predict(self, run: Runner, samples: Sequence[Sample], batch_size: int) -> list[Prediction]:
        for sample in samples if self.task.needs_mask_token else ():
            if self._tokenize(sample).ids.count(self.vocabulary.mask_id) != 1:
                mask = self.vocabulary.word(self.vocabulary.mask_id)
                raise OnnxpressError(f"Each text must hold {mask} exactly once, within the model's maximum length.")
        return [
            dataclasses.replace(self.task.predict(answer, self.vocabulary), truncated=is_truncated(answer.tokens))
            for answer in self.answers(run, samples, batch_size)
        ]

    def count_truncated(self, samples: Sequence[Sample]) -> int:
        has_text = isinstance(self.encoder, TextEncoder)
        return sum(is_truncated(self._tokenize(sample)) for sample in samples) if has_text else 0

    def _answer(self, sample: Sample, tokens: Encoding | None, outputs: Tensors) -> Answer:
        try:
            values = np.array(self.task.read(outputs, tokens, self.vocabulary), np.float32)
        except KeyError as missing:
            raise OnnxpressError(
                f"{self.task.name} needs an output called {missing}, and the model has {', '.join(outputs)}. "
                "Choose another --task."
            ) from None
        return Answer(values, sample, tokens, independent=self.vocabulary.independent or values.shape == (1,))

    def _array_answer(self, sample: Sample, outputs: Tensors) -> Answer:
        numbers = {
            name: at_real_tokens(array, sample.feed or {})
            for name, array in sorted(outputs.items())
            if isinstance(array, np.ndarray) and array.dtype.kind in "fiub"
        }
        if not numbers:
            raise OnnxpressError(
                f"None of the outputs {', '.join(outputs)} is an array of numbers, so nothing can be measured. "
                "Export the model with plain tensors as outputs, or use `onnxpress quantize`."
            )
        ends = tuple(itertools.accumulate(array.size for array in numbers.values()))
        return dataclasses.replace(self._answer(sample, None, numbers), outputs=outputs, ends=ends)

    def _tokenize(self, sample: Sample) -> Encoding:
        assert isinstance(self.encoder, TextEncoder)
        return self.encoder.tokenize(sample.text or "", sample.text_pair if self.task.takes_pairs else None)

    def _text_batches(self, encoder: TextEncoder, samples: Sequence[Sample], size: int) -> Iterator[Batch]:
        tokens = [self._tokenize(sample) for sample in samples]
        waiting = sorted(range(len(samples)), key=lambda index: -len(tokens[index]))
        start = 0
        while start < len(waiting):
            count = max(1, min(size, _MAX_TOKENS // max(len(tokens[waiting[start]]), 1)))
            indices = waiting[start : start + count]
            rows = [tokens[index] for index in indices]
            yield Batch(indices, encoder.pad(rows), rows)
            start += count

    def _row(self, outputs: Tensors, feed: Tensors, row: int) -> Tensors:
        return {
            name: array[row][feed["attention_mask"][row] == 1] if name in self.task.token_outputs else array[row]
            for name, array in outputs.items()
        }


def is_truncated(tokens: Encoding | None) -> bool:
    return tokens is not None and bool(tokens.overflowing)
