"""Processors for models that generate text. A sample's `continuation`, if set, is appended to its prompt."""

from __future__ import annotations

import abc
import collections
import dataclasses
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
from tokenizers import Encoding

from onnxpress.call import BATCH_SIZE, Call, Feature
from onnxpress.errors import OnnxpressError
from onnxpress.results import Prediction
from onnxpress.runtime.generation.decoder import Generator, open_decoder
from onnxpress.runtime.generation.decoding import Generated, Request, generate
from onnxpress.runtime.generation.ports import DECODER_IDS
from onnxpress.runtime.generation.rules import Rules, language_tokens, with_language
from onnxpress.runtime.generation.stopping import StopStrings
from onnxpress.runtime.processors.audio import AudioProcessor
from onnxpress.runtime.processors.chat import conversation
from onnxpress.runtime.processors.chunks import transcribe_in_chunks
from onnxpress.runtime.processors.image import ImageProcessor, dummy_image
from onnxpress.runtime.processors.model_files import ModelFiles
from onnxpress.runtime.processors.processor import Batch, Processor, Task, by_length
from onnxpress.runtime.processors.text import MAX_TOKENS, TextProcessor
from onnxpress.runtime.sample import Sample
from onnxpress.runtime.tensors import OpenFile, Runner, Tensors

_CONTINUATION_TOKENS = 256  # a base model may never end a plain text, so this is its limit if nothing names one
_TRIAL_LENGTHS = (1, 9, 4, 37)  # decoder lengths, chosen to differ from every encoder length
_Ask = Callable[[Sample, list[int]], Request]  # what to generate for a sample, given its prompt's tokens


class GeneratingProcessor(Processor):
    features: ClassVar[tuple[Feature, ...]] = (Feature.GENERATION,)
    generates = True

    def __init__(self, task: Task, files: ModelFiles) -> None:
        super().__init__(task, files)
        stored = files.json("generation_config.json")
        self._decoding = {name: value for name, value in stored.items() if name not in self.settings.not_followed}
        self.tokenizer, self.rules = files.tokenizer(), Rules.of(self._decoding)

    @abc.abstractmethod
    def room(self, prompt_length: int) -> int:
        """Return how many tokens the model can generate after a prompt of that length."""

    @abc.abstractmethod
    def prompts(self, feed: Tensors) -> list[list[int]]:
        """Return the decoder's prompt tokens for each row of `feed`, without padding."""

    def open(self, path: Path, open_file: OpenFile) -> Runner:
        return open_decoder(path, open_file)

    def decode(self, ids: Sequence[int]) -> str:
        return str(self.tokenizer.decode(list(ids), skip_special_tokens=True))

    def predict(self, run: Runner, samples: Sequence[Sample], call: Call) -> list[Prediction]:
        """Generate a text for each sample. With `on_text`, the samples are streamed one at a time, in order."""
        assert isinstance(run, Generator)
        decoding = self._decoding_for(call)
        rules, stops = Rules.of(decoding), StopStrings(decoding.get("stop_strings"), self.decode)

        def request(sample: Sample, prompt: list[int]) -> Request:
            return Request(prompt, self._most_steps(rules, sample, len(prompt)), rules, call.seed, stops.are_met)

        if call.on_text is None:
            batch_size = max(call.batch_size // (rules.beams.width if rules.beams else 1), 1)
            results = self._generated(run, samples, batch_size, request)
        else:
            results = [
                self._streamed(run, sample, request, stops, functools.partial(call.on_text, index))
                for index, sample in enumerate(samples)
            ]
        return [
            Prediction(
                text=stops.text(result.tokens),
                truncated=self.is_truncated(sample),
                finish_reason=result.finish_reason,
                new_tokens=len(result.tokens),
            )
            for sample, result in zip(samples, results, strict=True)
        ]

    def continued(self, model: Generator, samples: Sequence[Sample], tokens: int) -> list[Sample]:
        """Return the samples with their greedy continuations, on which two models are compared by teacher forcing."""
        rules = dataclasses.replace(self.rules, sampling=None, beams=None)

        def request(sample: Sample, prompt: list[int]) -> Request:
            return Request(prompt, max(min(len(rules.opening) + tokens, self.room(len(prompt))), 1), rules)

        results = self._generated(model, samples, BATCH_SIZE, request)
        return [
            dataclasses.replace(sample, continuation=tuple(result.tokens))
            for sample, result in zip(samples, results, strict=True)
        ]

    def _generated(self, model: Generator, samples: Sequence[Sample], size: int, request: _Ask) -> list[Generated]:
        found: dict[int, Generated] = {}
        for batch in self.batches(samples, size if self.pads_rows or not self.task.kind.is_text else 1):
            prompts = self.prompts(batch.feed)
            requests = [request(samples[index], prompt) for index, prompt in zip(batch.indices, prompts, strict=True)]
            steps = itertools.islice(
                generate(model.steps(batch.feed), requests), max(self.room(max(map(len, prompts))), 1)
            )
            (results,) = collections.deque(steps, maxlen=1)
            for index, result in zip(batch.indices, results, strict=True):
                # A batch stops when its longest prompt reaches the model's limit. A shorter one has more room alone.
                found[index] = (
                    result if result.finish_reason else self._generated(model, [samples[index]], 1, request)[0]
                )
        return [found[index] for index in range(len(samples))]

    def _streamed(
        self, model: Generator, sample: Sample, request: _Ask, stops: StopStrings, on_text: Callable[[str], None]
    ) -> Generated:
        feed, sent = next(self.batches([sample])).feed, 0
        for (result,) in generate(model.steps(feed), [request(sample, self.prompts(feed)[0])]):
            if len(settled := stops.settled(result.tokens)) > sent:
                on_text(settled[sent:])
                sent = len(settled)
        on_text(stops.text(result.tokens)[sent:])
        return result

    def _most_steps(self, rules: Rules, sample: Sample, prompt_length: int) -> int:
        """Return the limit on new tokens. If none is set, only plain-text continuations get a default cap."""
        stated, room = rules.most_steps(prompt_length), max(self.room(prompt_length), 1)
        if stated is None:
            is_continuation = isinstance(self, DecoderProcessor) and sample.messages is None
            return min(room, _CONTINUATION_TOKENS) if is_continuation else room
        if stated < 1:
            raise OnnxpressError(
                f"A prompt has {prompt_length:,} tokens, and the model's generation_config.json allows a max_length of "
                f"{rules.max_length} with the new ones. Shorten it, or pass --max-new-tokens."
            )
        return min(stated, room)

    def _decoding_for(self, call: Call) -> dict[str, Any]:
        """Return generation_config.json overridden by the call's options. Any sampling option turns sampling on."""
        filters = {"temperature": call.temperature, "top_k": call.top_k, "top_p": call.top_p, "min_p": call.min_p}
        given = filters | {
            "do_sample": any(value is not None for value in filters.values()) or None,
            "max_new_tokens": call.max_new_tokens,
            "num_beams": call.num_beams,
            "repetition_penalty": call.repetition_penalty,
            "stop_strings": call.stop,
        }
        return self._decoding | {name: value for name, value in given.items() if value is not None}


class DecoderProcessor(GeneratingProcessor):
    features = (Feature.GENERATION, Feature.CHAT)

    def is_one_input(self, inputs: object, call: Call) -> bool:
        is_conversation = isinstance(inputs, list | tuple) and bool(inputs) and isinstance(inputs[0], Mapping)
        return is_conversation or super().is_one_input(inputs, call)

    def sample(self, item: object, call: Call) -> Sample:
        if isinstance(item, str) and not call.chat and call.system is None and call.chat_template_kwargs is None:
            sample = Sample(item)
        elif isinstance(item, str | list | tuple):
            sample = Sample(messages=conversation(item, call.system), chat_variables=call.chat_template_kwargs)
        else:
            raise self._refusal(item, "texts, or lists of messages")
        if not len(prompt := self._prompt(sample)):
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

    def room(self, prompt_length: int) -> int:
        return self.tokenizer.settings.max_length - prompt_length + 1  # the last token is not fed back

    def prompts(self, feed: Tensors) -> list[list[int]]:
        return [ids[real == 1].tolist() for ids, real in zip(feed["input_ids"], feed["attention_mask"], strict=True)]

    def is_truncated(self, sample: Sample) -> bool:
        return bool(self._prompt(sample).overflowing)

    def token_count(self, sample: Sample) -> int:
        return len(self._prompt(sample))

    def for_calibration(self, sample: Sample, number: int) -> Sample:
        """Turn every second calibration sample into a chat message, if the model has a chat template."""
        chats = self.tokenizer.settings.chat_template and number % 2
        return dataclasses.replace(sample, messages=conversation(sample.text or "", None)) if chats else sample

    def _prompt(self, sample: Sample) -> Encoding:
        if sample.messages is None:
            return self.tokenizer.tokenize(sample.text or "", None)
        return self.tokenizer.tokenize_chat(sample.messages, sample.chat_variables)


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

    def room(self, prompt_length: int) -> int:
        return self.tokenizer.settings.max_length - prompt_length

    def prompts(self, feed: Tensors) -> list[list[int]]:
        return list(feed[DECODER_IDS].tolist())

    def is_truncated(self, sample: Sample) -> bool:
        return self._for_encoder.is_truncated(sample)

    def token_count(self, sample: Sample) -> int:
        return self._for_encoder.token_count(sample)

    def trial_feeds(self) -> Mapping[str, Tensors]:
        random, feeds = np.random.default_rng(0), self._for_encoder.trial_feeds() or self._encoder_feeds()
        trials = {}
        for (name, feed), length in zip(feeds.items(), itertools.cycle(_TRIAL_LENGTHS)):
            shape = (len(next(iter(feed.values()))), min(length, self.tokenizer.settings.max_length))
            ids = random.integers(0, self.tokenizer.tokenizer.get_vocab_size(with_added_tokens=False), shape)
            trials[f"{name}, then {shape[1]} tokens"] = {**feed, DECODER_IDS: ids}
        return trials

    def _encoder_feeds(self) -> dict[str, Tensors]:
        feeds = {}
        for words in ((1,), (11, 11), (20, 3, 8), (150, 40)):
            samples = [Sample(" ".join(str(number) for number in range(count))) for count in words]
            feed = next(self._for_encoder.batches(samples, len(samples))).feed
            feeds["{} x {}{}".format(*feed["input_ids"].shape, ", padded" if len(set(words)) > 1 else "")] = feed
        return feeds


class ImageToTextProcessor(EncoderDecoderProcessor):
    encoder_processor = ImageProcessor

    def _encoder_feeds(self) -> dict[str, Tensors]:
        images = [Sample(image=dummy_image((301, 223), seed)) for seed in range(3)]
        return {f"a batch of {count}": next(self._for_encoder.batches(images[-count:])).feed for count in (1, 2)}


class SpeechProcessor(EncoderDecoderProcessor):
    features = (Feature.GENERATION, Feature.LANGUAGES)
    encoder_processor = AudioProcessor

    def predict(self, run: Runner, samples: Sequence[Sample], call: Call) -> list[Prediction]:
        assert isinstance(self._for_encoder, AudioProcessor)
        if not self.settings.reads_whole:
            return super().predict(run, samples, call)
        transcribe = functools.partial(super().predict, run)
        return transcribe_in_chunks(samples, self._for_encoder.extractor.max_seconds, transcribe, call)

    def decisions(self) -> dict[str, object]:
        """Return the demo page's decoding settings, with the tokens allowed at the first steps for each language."""
        assert isinstance(self._for_encoder, AudioProcessor)
        names = {code: name.title() for name, code in reversed(list(self.settings.languages.items()))}  # aliases last
        languages = [
            {"name": names.get(code, code), "opening": Rules.of(with_language(self._decoding, code, {})).opening}
            for code in sorted(language_tokens(self._decoding), key=lambda code: names.get(code, code))
        ]
        rules = {
            name: getattr(self.rules, name) for name in ("start", "ends", "opening", "suppressed", "suppressed_first")
        }
        steps = self._most_steps(self.rules, Sample(), 1)
        return self._for_encoder.extractor.decisions() | rules | {"most_steps": steps, "languages": languages}

    def _decoding_for(self, call: Call) -> dict[str, Any]:
        decoding = super()._decoding_for(call)
        return (
            decoding if call.language is None else with_language(decoding, str(call.language), self.settings.languages)
        )
