"""Answers from Transformers' `generate`, with the model's own settings but without sampling."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers

from onnxpress.call import Call
from onnxpress.export.checkpoints.loading import Loaded
from onnxpress.export.checkpoints.torch_generator import TorchGenerator
from onnxpress.export.libraries.pipelines import waveform
from onnxpress.export.libraries.raw_inputs import library_image, library_tokenizer, stated_length
from onnxpress.export.preprocessors import load_processor
from onnxpress.export.source import Library
from onnxpress.results import Prediction
from onnxpress.runtime.sample import Kind, Sample
from onnxpress.runtime.tensors import Runner


def generation_library(loaded: Loaded) -> Library:
    model, kind, config = loaded.model, loaded.task.kind, loaded.model.generation_config
    tokenizer, has_encoder = library_tokenizer(loaded), bool(model.config.is_encoder_decoder)
    media: Any = None
    if kind is Kind.AUDIO:
        media = load_processor(loaded.checkpoint, transformers.AutoFeatureExtractor, "feature extractor")
    elif kind is Kind.IMAGE:  # with Pillow, as the bundle does: a changed pixel may change a word
        media = load_processor(loaded.checkpoint, transformers.AutoImageProcessor, "image processor", backend="pil")
    # With one beam, cutting the text at a stop string afterwards is equivalent, and avoids indexing the vocabulary.
    stopping = (
        {"tokenizer": tokenizer} if config.stop_strings and (config.num_beams or 1) > 1 else {"stop_strings": None}
    )

    def inputs(sample: Sample, call: Call) -> dict[str, Any]:
        if kind is Kind.AUDIO:
            sound = media(waveform(sample, media), sampling_rate=media.sampling_rate, return_tensors="pt")
            language = call.language or loaded.checkpoint.options.language
            return {**sound, "return_timestamps": False, "force_unique_generate_call": True, "language": language}
        if kind is Kind.IMAGE:
            return dict(media(library_image(sample), return_tensors="pt"))
        if call.chat:
            turns = [{"role": "user", "content": sample.text}]
            tokens = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
        else:
            tokens = tokenizer(sample.text, truncation=True, return_tensors="pt")
        return {name: tokens[name] for name in ("input_ids", "attention_mask") if name in tokens}

    def generated(sample: Sample, call: Call) -> Prediction:
        given, length = inputs(sample, call), {"max_new_tokens": call.max_new_tokens} if call.max_new_tokens else {}
        with torch.no_grad(), loaded.reading():
            ids = model.generate(**given, **length, **stopping, do_sample=False, use_cache=True)[0]
        new, ends = ids[1 if has_encoder else given["input_ids"].shape[1] :].tolist(), np.ravel(config.eos_token_id)
        new = new[: next((place for place, token in enumerate(new) if token in ends), None)]
        text = tokenizer.decode(new, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        for stop in np.ravel(config.stop_strings or []).tolist():
            text = text.partition(stop)[0]
        return Prediction(text=text)

    def answer(samples: Sequence[Sample], call: Call, original: Runner) -> list[Prediction]:
        return [generated(sample, call) for sample in samples]

    return Library(
        "Transformers' generate",
        answer,
        reads_long=has_encoder,
        max_length=stated_length(tokenizer.model_max_length) if has_encoder else None,
        generated_length=config.max_new_tokens or config.max_length,
        network=TorchGenerator(loaded) if loaded.checkpoint.adapter else None,
    )
