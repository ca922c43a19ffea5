"""Answers from Transformers' `generate`, without sampling or beams."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers

from onnxpress.export.checkpoints.loading import Loaded
from onnxpress.export.libraries.pipelines import library_tokenizer, waveform
from onnxpress.export.preprocessors import load_processor
from onnxpress.export.source import Library
from onnxpress.results import Prediction
from onnxpress.runtime.media.images import open_image
from onnxpress.runtime.processors.processor import Call
from onnxpress.runtime.sample import Kind, Sample
from onnxpress.runtime.tensors import Runner


def generation_library(loaded: Loaded) -> Library:
    model, tokenizer, hears = loaded.model, library_tokenizer(loaded), loaded.task.kind is Kind.AUDIO
    extractor: Any = hears and load_processor(loaded.checkpoint, transformers.AutoFeatureExtractor, "feature extractor")
    sees = loaded.task.kind is Kind.IMAGE  # with Pillow, as the bundle does: a changed pixel may change a word
    images: Any = sees and load_processor(
        loaded.checkpoint, transformers.AutoImageProcessor, "image processor", backend="pil"
    )

    def inputs(sample: Sample, call: Call) -> dict[str, Any]:
        if hears:
            sound = extractor(waveform(sample, extractor), sampling_rate=extractor.sampling_rate, return_tensors="pt")
            language = call.language or loaded.checkpoint.options.language
            return {**sound, "return_timestamps": False, "force_unique_generate_call": True, "language": language}
        if images:
            return dict(images(open_image(sample.image or ""), return_tensors="pt"))
        if call.chat:
            turns = [{"role": "user", "content": sample.text}]
            tokens = tokenizer.apply_chat_template(turns, add_generation_prompt=True, return_tensors="pt")
        else:
            tokens = tokenizer(sample.text, truncation=True, return_tensors="pt")
        return {name: tokens[name] for name in ("input_ids", "attention_mask") if name in tokens}

    def written(sample: Sample, call: Call) -> Prediction:
        given = inputs(sample, call)
        # It counts a forced first token among the new ones.
        count = (call.max_new_tokens or 1) + (model.generation_config.forced_bos_token_id is not None)
        with torch.no_grad(), loaded.reading():
            ids = model.generate(
                **given, max_new_tokens=count, do_sample=False, num_beams=1, use_cache=True, stop_strings=None
            )[0]
        new = ids[1 if model.config.is_encoder_decoder else given["input_ids"].shape[1] :].tolist()
        ends = np.ravel(model.generation_config.eos_token_id).tolist()
        new = new[:-1] if new[-1:] and new[-1] in ends else new
        text = tokenizer.decode(new, skip_special_tokens=True, clean_up_tokenization_spaces=False)
        for stop in np.ravel(model.generation_config.stop_strings or []).tolist():
            text = text.partition(stop)[0]
        return Prediction(text=text)

    def answer(samples: Sequence[Sample], call: Call, original: Runner) -> list[Prediction]:
        return [written(sample, call) for sample in samples]

    return Library("Transformers' generate", answer, reads_long=bool(model.config.is_encoder_decoder))
