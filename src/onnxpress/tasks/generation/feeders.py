"""Batches for models that generate. A sample's `continuation`, once it has one, follows its prompt."""

from __future__ import annotations

import abc
import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from tokenizers import Encoding

from onnxpress.errors import OnnxpressError
from onnxpress.graph.decoder_ports import DECODER_IDS
from onnxpress.samples.sample import Sample
from onnxpress.tasks.encoding.audio import AudioEncoder
from onnxpress.tasks.encoding.prompt import TEXT
from onnxpress.tasks.encoding.text import TextEncoder
from onnxpress.tasks.feeding.feeder import Batch, Feeder, by_length
from onnxpress.tasks.feeding.recordings import AudioFeeder
from onnxpress.tasks.feeding.texts import MAX_TOKENS, TextFeeder
from onnxpress.tasks.generation import tasks
from onnxpress.tasks.generation.greedy import Rules
from onnxpress.tasks.task import Task, Tensors, Vocabulary

_TRIAL_LENGTHS = (1, 9, 4, 37)  # of a decoder's ids; none is also a length of the encoder's


class GeneratingFeeder(Feeder):
    def __init__(self, text: TextEncoder, rules: Rules) -> None:
        self.text, self.text_settings, self.rules = text, text.settings, rules

    @abc.abstractmethod
    def room(self, feed: Tensors) -> int:
        """How many tokens can follow those in `feed`."""

    def spelled(self, ids: Sequence[int]) -> str:
        return str(self.text.decode(list(ids), skip_special_tokens=True))

    def with_words(self, vocabulary: Vocabulary) -> Vocabulary:
        return dataclasses.replace(vocabulary, text=self.spelled)


class DecoderFeeder(GeneratingFeeder):
    def batches(self, samples: Sequence[Sample], size: int) -> Iterator[Batch]:
        most = self.text.settings.max_length
        rows = [[*self._prompt(sample).ids, *(sample.continuation or ())][:most] for sample in samples]
        for indices in by_length(list(map(len, rows)), size, MAX_TOKENS):
            shape = (len(indices), max(len(rows[indices[0]]), 1))
            ids, mask = np.full(shape, self.text.settings.pad_id), np.zeros(shape, np.int64)
            for place, index in enumerate(indices):
                start = shape[1] - len(rows[index])
                ids[place, start:], mask[place, start:] = rows[index], 1
            yield Batch(indices, {"input_ids": ids, "attention_mask": mask}, [None] * len(indices))

    def row(self, batch: Batch, outputs: Tensors, row: int) -> Tensors:
        return {name: array[row, -int(batch.feed["attention_mask"][row].sum()) :] for name, array in outputs.items()}

    def room(self, feed: Tensors) -> int:
        return int(self.text.settings.max_length - feed["input_ids"].shape[1] + 1)  # the last token is not fed back

    def is_truncated(self, sample: Sample) -> bool:
        return bool(self._prompt(sample).overflowing)

    def refuse_unsuited(self, sample: Sample) -> None:
        prompt = self._prompt(sample)
        if not len(prompt):
            raise OnnxpressError("A prompt is empty, so there is nothing to go on from. Give some text.")
        if prompt.overflowing:
            most = self.text.settings.max_length
            raise OnnxpressError(f"A prompt is longer than the model's {most:,} tokens. Shorten it.")

    def for_calibration(self, sample: Sample, number: int) -> Sample:
        """A model that can chat is calibrated on both ways of using it."""
        return dataclasses.replace(sample, is_chat=bool(self.text.settings.chat_prompt and number % 2))

    def _prompt(self, sample: Sample) -> Encoding:
        if not sample.is_chat:
            return self.text.tokenize(sample.text or "", None)
        if self.text.settings.chat_prompt is None:
            raise OnnxpressError("This model has no chat template that works. Leave out --chat.")
        return self.text.tokenize_chat(self.text.settings.chat_prompt.replace(TEXT, sample.text or ""))


class EncoderDecoderFeeder(GeneratingFeeder):
    def __init__(self, text: TextEncoder, rules: Rules, for_encoder: Feeder) -> None:
        super().__init__(text, rules)
        if rules.start is None:
            raise OnnxpressError("The model's generation_config.json names no decoder_start_token_id. Add it.")
        self._for_encoder, self._start = for_encoder, rules.start

    def batches(self, samples: Sequence[Sample], size: int) -> Iterator[Batch]:
        def length(index: int) -> int:
            return len(samples[index].continuation or ())

        # The decoder takes no mask, so only continuations of one length share a batch.
        for _, group in itertools.groupby(sorted(range(len(samples)), key=length), length):
            alike = list(group)
            for batch in self._for_encoder.batches([samples[index] for index in alike], size):
                indices = [alike[place] for place in batch.indices]
                ids = np.array([[self._start, *(samples[index].continuation or ())] for index in indices])
                yield Batch(indices, {**batch.feed, DECODER_IDS: ids}, batch.tokens)

    def room(self, feed: Tensors) -> int:
        return int(self.text.settings.max_length - feed[DECODER_IDS].shape[1])

    def is_truncated(self, sample: Sample) -> bool:
        return self._for_encoder.is_truncated(sample)

    def refuse_unsuited(self, sample: Sample) -> None:
        if sample.is_chat:
            raise OnnxpressError("This model has no chat template. Leave out --chat.")

    def trial_feeds(self) -> Mapping[str, Tensors]:
        random, feeds = np.random.default_rng(0), self._for_encoder.trial_feeds() or self._text_feeds()
        trials = {}
        for (name, feed), length in zip(feeds.items(), itertools.cycle(_TRIAL_LENGTHS)):
            shape = (len(next(iter(feed.values()))), min(length, self.text.settings.max_length))
            ids = random.integers(0, self.text.tokenizer.get_vocab_size(with_added_tokens=False), shape)
            trials[f"{name}, then {shape[1]} tokens"] = {**feed, DECODER_IDS: ids}
        return trials

    def _text_feeds(self) -> dict[str, Tensors]:
        feeds = {}
        for words in ((1,), (11, 11), (20, 3, 8), (150, 40)):
            samples = [Sample(" ".join(str(number) for number in range(count))) for count in words]
            feed = next(self._for_encoder.batches(samples, len(samples))).feed
            feeds["{} x {}{}".format(*feed["input_ids"].shape, ", padded" * (len(set(words)) > 1))] = feed
        return feeds


def generating_feeder(
    task: Task, text: TextEncoder, generation_config: Mapping[str, Any], audio: AudioEncoder | None
) -> GeneratingFeeder:
    rules = Rules.of(generation_config)
    if task is tasks.TEXT:
        return DecoderFeeder(text, rules)
    return EncoderDecoderFeeder(text, rules, AudioFeeder(audio) if audio else TextFeeder(task, text))
