"""Processors for models that generate. A sample's `continuation`, once it has one, follows its prompt."""

from __future__ import annotations

import abc
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, ClassVar

import numpy as np
from tokenizers import Encoding

from onnxpress.errors import OnnxpressError, check_range, unknown_choice
from onnxpress.results import Prediction
from onnxpress.runtime.generation.decoder import Generator, open_decoder
from onnxpress.runtime.generation.greedy import Rules, greedy
from onnxpress.runtime.generation.ports import DECODER_IDS
from onnxpress.runtime.processors.audio import AudioProcessor
from onnxpress.runtime.processors.chunks import transcribe_in_chunks
from onnxpress.runtime.processors.processor import BATCH_SIZE, Batch, Call, ModelFiles, Processor, by_length
from onnxpress.runtime.processors.text import MAX_TOKENS, TextProcessor
from onnxpress.runtime.sample import Sample
from onnxpress.runtime.tensors import OpenFile, Runner, Tensors

if TYPE_CHECKING:
    from onnxpress.runtime.tasks.task import Task

_USUAL_NEW_TOKENS = 256
_TRIAL_LENGTHS = (1, 9, 4, 37)  # of a decoder's ids; none is also a length of the encoder's
_UNFINISHED = "\ufffd"  # what the first bytes of a character decode to, until the rest have come


class GeneratingProcessor(Processor):
    options: ClassVar[tuple[str, ...]] = ("chat", "max_new_tokens")
    generates = True

    def __init__(self, task: Task, files: ModelFiles) -> None:
        super().__init__(task, files)
        stored = files.json("generation_config.json")
        self._decoding = {name: value for name, value in stored.items() if name not in self.settings.not_followed}
        self.tokenizer, self.rules = files.tokenizer(), Rules.of(self._decoding)

    @abc.abstractmethod
    def room(self, feed: Tensors) -> int:
        """How many tokens can follow those in `feed`."""

    def open(self, path: Path, open_file: OpenFile) -> Runner:
        return open_decoder(path, open_file)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), skip_special_tokens=True))

    def predict(self, run: Runner, samples: Sequence[Sample], call: Call) -> list[Prediction]:
        """With `on_text`, the samples are taken one at a time and in order."""
        assert isinstance(run, Generator)
        check_range(call.max_new_tokens, "--max-new-tokens", 1, 10**6)
        tokens, texts, rules = call.max_new_tokens or _USUAL_NEW_TOKENS, [""] * len(samples), self._rules_for(call)
        if call.on_text is None:
            for batch in self._with_room(samples, call.batch_size, tokens):
                *_, rows = self._growing(run, batch, rules, tokens)
                for index, row in zip(batch.indices, rows, strict=True):
                    texts[index] = self.decode(row)
        else:
            for index, sample in enumerate(samples):
                for piece in self._pieces(self._growing(run, next(self.batches([sample])), rules, tokens)):
                    texts[index] += piece
                    call.on_text(index, piece)
        return [Prediction(text=text, truncated=self.is_truncated(s)) for text, s in zip(texts, samples, strict=True)]

    def continued(self, model: Generator, samples: Sequence[Sample], tokens: int) -> list[Sample]:
        """With what `model` writes next, along which two models are then compared (teacher forcing)."""
        results = list(samples)
        for batch in self.batches(samples):
            *_, rows = self._growing(model, batch, self.rules, tokens)
            for index, row in zip(batch.indices, rows, strict=True):
                results[index] = dataclasses.replace(samples[index], continuation=tuple(row))
        return results

    def _with_room(self, samples: Sequence[Sample], size: int, tokens: int) -> Iterator[Batch]:
        """A batch stops when its longest row reaches the model's limit. Where that may happen, each row goes alone."""
        for batch in self.batches(samples, size):
            if self.room(batch.feed) >= tokens or DECODER_IDS in batch.feed:
                yield batch
            else:
                yield from (dataclasses.replace(next(self.batches([samples[i]])), indices=[i]) for i in batch.indices)

    def _rules_for(self, call: Call) -> Rules:
        return self.rules

    def _growing(self, model: Generator, batch: Batch, rules: Rules, tokens: int) -> Iterator[list[list[int]]]:
        feed = batch.feed
        if DECODER_IDS in feed:
            prompts = feed[DECODER_IDS].tolist()
        else:
            prompts = [
                ids[real == 1].tolist() for ids, real in zip(feed["input_ids"], feed["attention_mask"], strict=True)
            ]
        return greedy(model.steps(feed), rules, prompts, max(min(len(rules.opening) + tokens, self.room(feed)), 1))

    def _pieces(self, growing: Iterator[list[list[int]]]) -> Iterator[str]:
        given, text = 0, ""
        for (row,) in growing:
            text = self.decode(row)
            if len(sure := text.rstrip(_UNFINISHED)) > given:
                yield sure[given:]
                given = len(sure)
        yield text[given:]


class DecoderProcessor(GeneratingProcessor):
    def sample(self, item: object, call: Call) -> Sample:
        if not isinstance(item, str):
            raise self._refusal(item, "texts")
        prompt = self._prompt(sample := Sample(item, is_chat=call.chat))
        if not len(prompt):
            raise OnnxpressError("A prompt is empty, so there is nothing to go on from. Give some text.")
        if prompt.overflowing:
            most = self.tokenizer.settings.max_length
            raise OnnxpressError(f"A prompt is longer than the model's {most:,} tokens. Shorten it.")
        return sample

    def batches(self, samples: Sequence[Sample], size: int = BATCH_SIZE) -> Iterator[Batch]:
        settings = self.tokenizer.settings
        rows = [[*self._prompt(sample).ids, *(sample.continuation or ())][: settings.max_length] for sample in samples]
        for indices in by_length(list(map(len, rows)), size, MAX_TOKENS):
            shape = (len(indices), max(len(rows[indices[0]]), 1))
            ids, mask = np.full(shape, settings.pad_id), np.zeros(shape, np.int64)
            for place, index in enumerate(indices):
                start = shape[1] - len(rows[index])
                ids[place, start:], mask[place, start:] = rows[index], 1
            yield Batch(indices, {"input_ids": ids, "attention_mask": mask}, [None] * len(indices))

    def row(self, batch: Batch, outputs: Tensors, row: int) -> Tensors:
        return {name: array[row, -int(batch.feed["attention_mask"][row].sum()) :] for name, array in outputs.items()}

    def room(self, feed: Tensors) -> int:
        return int(self.tokenizer.settings.max_length - feed["input_ids"].shape[1] + 1)  # the last is not fed back

    def is_truncated(self, sample: Sample) -> bool:
        return bool(self._prompt(sample).overflowing)

    def for_calibration(self, sample: Sample, number: int) -> Sample:
        """A model that can chat is calibrated on both ways of using it."""
        return dataclasses.replace(sample, is_chat=bool(self.tokenizer.settings.chat_template and number % 2))

    def _prompt(self, sample: Sample) -> Encoding:
        if not sample.is_chat:
            return self.tokenizer.tokenize(sample.text or "", None)
        return self.tokenizer.tokenize_chat([{"role": "user", "content": sample.text or ""}])


class EncoderDecoderProcessor(GeneratingProcessor):
    encoder_processor: ClassVar[type[Processor]] = TextProcessor

    def __init__(self, task: Task, files: ModelFiles) -> None:
        super().__init__(task, files)
        if self.rules.start is None:
            raise OnnxpressError("The model's generation_config.json names no decoder_start_token_id. Add it.")
        self._start = self.rules.start
        self._for_encoder = self.encoder_processor(task, files)

    def is_one_input(self, inputs: object, call: Call) -> bool:
        return self._for_encoder.is_one_input(inputs, call)

    def sample(self, item: object, call: Call) -> Sample:
        if call.chat:
            raise OnnxpressError("This model has no chat template. Leave out --chat.")
        return self._for_encoder.sample(item, call)

    def batches(self, samples: Sequence[Sample], size: int = BATCH_SIZE) -> Iterator[Batch]:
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
        return int(self.tokenizer.settings.max_length - feed[DECODER_IDS].shape[1])

    def is_truncated(self, sample: Sample) -> bool:
        return self._for_encoder.is_truncated(sample)

    def trial_feeds(self) -> Mapping[str, Tensors]:
        random, feeds = np.random.default_rng(0), self._for_encoder.trial_feeds() or self._text_feeds()
        trials = {}
        for (name, feed), length in zip(feeds.items(), itertools.cycle(_TRIAL_LENGTHS)):
            shape = (len(next(iter(feed.values()))), min(length, self.tokenizer.settings.max_length))
            ids = random.integers(0, self.tokenizer.tokenizer.get_vocab_size(with_added_tokens=False), shape)
            trials[f"{name}, then {shape[1]} tokens"] = {**feed, DECODER_IDS: ids}
        return trials

    def _text_feeds(self) -> dict[str, Tensors]:
        feeds = {}
        for words in ((1,), (11, 11), (20, 3, 8), (150, 40)):
            samples = [Sample(" ".join(str(number) for number in range(count))) for count in words]
            feed = next(self._for_encoder.batches(samples, len(samples))).feed
            feeds["{} x {}{}".format(*feed["input_ids"].shape, ", padded" * (len(set(words)) > 1))] = feed
        return feeds


class SpeechProcessor(EncoderDecoderProcessor):
    options = ("chat", "max_new_tokens", "language")
    encoder_processor = AudioProcessor

    def predict(self, run: Runner, samples: Sequence[Sample], call: Call) -> list[Prediction]:
        assert isinstance(self._for_encoder, AudioProcessor)
        if not self.settings.reads_whole:
            return super().predict(run, samples, call)
        transcribe = functools.partial(super().predict, run)
        return transcribe_in_chunks(samples, self._for_encoder.extractor.max_seconds, transcribe, call)

    def _rules_for(self, call: Call) -> Rules:
        if call.language is None:
            return self.rules
        known = self._decoding.get("lang_to_id") if self._decoding.get("is_multilingual", True) else None
        if not known:
            raise OnnxpressError("This model hears only one language. Leave out --language.")
        given = str(call.language).lower()
        if f"<|{(code := self.settings.languages.get(given, given))}|>" not in known:
            raise unknown_choice("language", call.language, (token.strip("<|>") for token in known))
        return Rules.of({**self._decoding, "language": code})
