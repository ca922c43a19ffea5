"""Processors for single texts and for pairs of texts."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import ClassVar

import numpy as np
from tokenizers import Encoding

from onnxpress.call import BATCH_SIZE, Call, Feature
from onnxpress.errors import OnnxpressError, unknown_choice
from onnxpress.runtime.processors.model_files import ModelFiles
from onnxpress.runtime.processors.processor import Batch, Processor, Task, by_length
from onnxpress.runtime.processors.tokenization import POOLING_MASK
from onnxpress.runtime.sample import Kind, Sample
from onnxpress.runtime.tensors import Tensors

MAX_TOKENS = 2048  # in one batch, padding included


class TextProcessor(Processor):
    features: ClassVar[tuple[Feature, ...]] = (Feature.PROMPTS,)

    def __init__(self, task: Task, files: ModelFiles) -> None:
        super().__init__(task, files)
        self.tokenizer = files.tokenizer()

    def sample(self, item: object, call: Call) -> Sample:
        if not isinstance(item, str):
            raise self._refusal(item, "texts")
        return self._text_sample(item, None, call)

    def tokenize(self, sample: Sample) -> Encoding:
        return self.tokenizer.cut_to(sample.max_length).tokenize(sample.text or "", None, sample.prompt)

    def batches(self, samples: Sequence[Sample], size: int = BATCH_SIZE) -> Iterator[Batch]:
        tokens = [self.tokenize(sample) for sample in samples]
        for indices in by_length(list(map(len, tokens)), size if self.pads_rows else 1, MAX_TOKENS):
            rows = [tokens[index] for index in indices]
            feed = self.tokenizer.pad(rows)
            if not self.tokenizer.settings.pools_prompt:
                skipped = np.array([[self.tokenizer.prompt_length(samples[index].prompt)] for index in indices])
                feed[POOLING_MASK] = feed["attention_mask"] * (feed["position_ids"] >= skipped)
            yield Batch(indices, feed, rows)

    def row(self, batch: Batch, outputs: Tensors, row: int) -> Tensors:
        mask = batch.feed["attention_mask"][row]
        length = np.count_nonzero(mask)
        real = slice(len(mask) - length, None) if self.tokenizer.settings.pad_left else slice(length)
        return {
            name: array[row][real] if name in self.task.token_outputs else array[row] for name, array in outputs.items()
        }

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), skip_special_tokens=False)).strip()

    def is_truncated(self, sample: Sample) -> bool:
        return bool(self.tokenize(sample).overflowing)

    def has_other_alphabet(self, sample: Sample) -> bool:
        texts = (sample.text, sample.text_pair, sample.template, *(sample.candidates or ()))
        return any(map(self.tokenizer.has_other_alphabet, filter(None, texts)))

    def token_count(self, sample: Sample) -> int:
        return len(self.tokenize(sample))

    def _text_sample(self, text: str, pair: str | None, call: Call) -> Sample:
        prompt = self._prompt(call.prompt_name)
        if call.max_length is not None:
            least, most = self.tokenizer.least_limit(pair is not None, prompt), self.tokenizer.settings.max_length
            if not least <= call.max_length <= most:
                raise OnnxpressError(
                    f"--max-length must be from {least:,}, which leaves room beside the special tokens and the "
                    f"prompt, to the bundle's own {most:,}. For more, build the bundle with a higher limit."
                )
        return Sample(text, pair, prompt=prompt, max_length=call.max_length)

    def _prompt(self, name: str | None) -> str | None:
        prompts = self.tokenizer.settings.prompts
        if name is not None and not prompts:
            raise OnnxpressError("This bundle has no prompts. Leave out --prompt-name, or build it with --prompts.")
        if name is not None and name not in list(prompts):
            raise unknown_choice("prompt name", name, prompts)
        return None if name is None else prompts[name]


class PairProcessor(TextProcessor):
    """Encodes two texts as one sequence. It takes single texts too, unless the task requires pairs."""

    features: ClassVar[tuple[Feature, ...]] = (Feature.PAIRS, Feature.PROMPTS)

    def is_one_input(self, inputs: object, call: Call) -> bool:
        is_one_pair = self.task.kind is Kind.PAIR and call.query is None and isinstance(inputs, tuple)
        return (is_one_pair and _is_pair(inputs)) or super().is_one_input(inputs, call)

    def sample(self, item: object, call: Call) -> Sample:
        if call.query is not None and isinstance(item, str):
            return self._text_sample(call.query, item, call)
        if call.query is None and isinstance(item, tuple | list) and _is_pair(item):
            return self._text_sample(item[0], item[1], call)
        if self.task.kind is Kind.PAIR:
            raise self._refusal(item, "a --query with texts, or tuples of two texts")
        return super().sample(item, call)

    def tokenize(self, sample: Sample) -> Encoding:
        return self.tokenizer.cut_to(sample.max_length).tokenize(sample.text or "", sample.text_pair, sample.prompt)


def _is_pair(item: object) -> bool:
    return isinstance(item, tuple | list) and len(item) == 2 and all(isinstance(part, str) for part in item)
