"""Reference answers that use Transformers only to prepare the inputs, for a model whose outputs no library reads."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import transformers

from onnxpress.call import Call
from onnxpress.export.hub import Checkpoint
from onnxpress.export.image_settings import needs_torchvision
from onnxpress.export.libraries.raw_inputs import library_image, stated_length
from onnxpress.export.preprocessors import load_processor
from onnxpress.export.source import Library
from onnxpress.results import Prediction
from onnxpress.runtime.processors.image import ImageProcessor, dummy_image
from onnxpress.runtime.processors.processor import Batch, Processor
from onnxpress.runtime.processors.tokenization import POOLING_MASK
from onnxpress.runtime.sample import Sample
from onnxpress.runtime.tensors import Array, Runner, sqnr

_PROBE, _SAME_PIXELS_DB = (301, 223), 80.0
_ANOTHER_RESIZING_DB = 15.0  # torchvision and Pillow round pixels differently, and a deep network amplifies that


def text_library(tokenizer: Any, processor: Processor) -> Library:
    settings = processor.text_settings
    assert settings is not None

    def prepare(sample: Sample, call: Call) -> Batch:
        prompt = settings.prompts.get(call.prompt_name or "", settings.prefix)
        text = prompt + (sample.text or "")
        keywords = {"return_token_type_ids": True, "return_attention_mask": True, "return_tensors": "np"}
        tokens = tokenizer(text.lower() if settings.lower_case else text, sample.text_pair, truncation=True, **keywords)
        positions = np.arange(tokens["input_ids"].shape[1])[None]
        own = tokenizer(prompt)["input_ids"] if prompt else []
        skipped = len(own) - bool(own and own[-1] in tokenizer.all_special_ids)
        feed = {**tokens, "position_ids": positions, POOLING_MASK: (positions >= skipped).astype(np.int64)}
        return Batch([0], feed, tokens.encodings)

    name = "the original behind Transformers' tokenizer"
    answer, limit = _around_original(processor, prepare), stated_length(tokenizer.model_max_length)
    return Library(name, answer, reads_long=not processor.task.reads_offsets, max_length=limit)


def image_library(checkpoint: Checkpoint, processor: Processor) -> Library | str:
    def library(images: Any) -> Library:
        def prepare(sample: Sample, call: Call) -> Batch:
            return Batch([0], {"pixel_values": _pixels(images, sample)}, [None])

        return Library("the original behind Transformers' image processor", _around_original(processor, prepare))

    return with_image_processor(checkpoint, processor, library)


def with_image_processor(checkpoint: Checkpoint, processor: Processor, make: Callable[[Any], Library]) -> Library | str:
    """Call `make` with Transformers' image processor, or say why that processor cannot be the reference."""
    if needs_torchvision(checkpoint.folder):
        return "Transformers needs torchvision to prepare its images"
    assert isinstance(processor, ImageProcessor)
    images = load_processor(checkpoint, transformers.AutoImageProcessor, "image processor")
    theirs = _pixels(images, Sample(image=dummy_image(_PROBE)))
    ours = processor.transform.encode(dummy_image(_PROBE))[None]
    if theirs.shape != ours.shape:
        return "Transformers keeps each image's shape, and the bundle takes its middle square"
    is_same = sqnr([theirs], [ours]) >= _SAME_PIXELS_DB
    return make(images) if is_same else dataclasses.replace(make(images), least_db=_ANOTHER_RESIZING_DB)


def _pixels(images: Any, sample: Sample) -> Array:
    return np.asarray(images(library_image(sample), return_tensors="np")["pixel_values"])


def _around_original(
    processor: Processor, prepare: Callable[[Sample, Call], Batch]
) -> Callable[[Sequence[Sample], Call, Runner], list[Prediction]]:
    def answer(samples: Sequence[Sample], call: Call, original: Runner) -> list[Prediction]:
        batches = [(sample, prepare(sample, call)) for sample in samples]
        answers = (processor.answer(sample, batch, original(batch.feed), 0) for sample, batch in batches)
        return [processor.task.predict(item, processor) for item in answers]

    return answer
