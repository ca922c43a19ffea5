"""Answers from sentence-transformers, which loads the model's folder anew and reads every file of it by itself."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import torch

from onnxpress.export.checkpoints.heads import is_causal
from onnxpress.export.checkpoints.loading import Loaded
from onnxpress.export.checkpoints.safetensors_index import stored_floats
from onnxpress.export.checkpoints.streamed_weights import StreamedWeights, commonest_type
from onnxpress.export.libraries.pipelines import library_tokenizer, pipeline_library, pooled_library
from onnxpress.export.libraries.preprocessing import text_library
from onnxpress.export.preprocessors import position_limit
from onnxpress.export.sentence_folder import CROSS_ENCODER, DENSE, SentenceFolder
from onnxpress.export.source import Library
from onnxpress.results import Label, Prediction
from onnxpress.runtime.processors.processor import Call, Processor
from onnxpress.runtime.sample import Sample
from onnxpress.runtime.tasks import feature_extraction, text_ranking
from onnxpress.runtime.tensors import Runner

_NO_LIMIT = 1_000_000


def sentence_library(loaded: Loaded, sentence: SentenceFolder | None, processor: Processor) -> Library | str:
    options, embeds = loaded.checkpoint.options, processor.task is feature_extraction.TASK
    is_pooled = sentence is not None and any(step.kind == "Pooling" for step in sentence.steps)
    if options.pooling == "pooler" or (embeds and loaded.checkpoint.tokenizer):
        return text_library(library_tokenizer(loaded), processor)
    if embeds and (sentence is None or not (is_pooled or sentence.feature == "sentence_embedding")):
        return pooled_library(loaded, processor, options.pooling or ("last" if is_causal(loaded.model) else "mean"))
    has_several = not (sentence and sentence.steps) and loaded.model.config.num_labels > 1
    has_idle_template = sentence is None and library_tokenizer(loaded).chat_template
    if processor.task is text_ranking.TASK and (has_several or has_idle_template or loaded.checkpoint.tokenizer):
        return pipeline_library(loaded, processor)
    model, reading = load_in_library(loaded, processor, DENSE if embeds else CROSS_ENCODER)

    def answer(samples: Sequence[Sample], call: Call, original: Runner) -> list[Prediction]:
        keywords = {"batch_size": call.batch_size, "prompt_name": call.prompt_name, "show_progress_bar": False}
        with reading():
            if embeds:
                return [Prediction(vector=tuple(row)) for row in model.encode([s.text for s in samples], **keywords)]
            is_softmax = processor.settings.activation is None
            rows = model.predict([(s.text, s.text_pair) for s in samples], apply_softmax=is_softmax, **keywords)
        if processor.task is text_ranking.TASK:
            return [Prediction(score=float(row)) for row in rows]
        return [Prediction(labels=tuple(map(Label, processor.labels, row.tolist()))) for row in rows]

    def as_pair(sample: Sample) -> Sample:
        return sample if embeds or sample.text_pair else Sample("What is this about?", sample.text)

    return Library(f"sentence-transformers' {'encode' if embeds else 'predict'}", answer, suited=as_pair)


def load_in_library(loaded: Loaded, processor: Processor, kind: str) -> tuple[Any, Any]:
    """The model, and what makes the context in which it can compute."""
    import sentence_transformers  # it takes seconds to import

    options, folder = loaded.checkpoint.options, loaded.checkpoint.folder
    stored = stored_floats(folder) if loaded.streamed else []
    model = getattr(sentence_transformers, kind)(
        str(folder),
        device="cpu",
        local_files_only=True,
        trust_remote_code=options.trust_remote_code,
        prompts=dict(options.prompts or {}),
        default_prompt_name=options.prompt_name,
        model_kwargs={"dtype": commonest_type(stored), "use_safetensors": None if options.allow_pickle else True},
    )
    assert processor.text_settings is not None
    # Left to itself, it fails on a text that is longer than the model, or takes all the memory.
    unstated = processor.text_settings.max_length if model.max_seq_length >= _NO_LIMIT else model.max_seq_length
    model.max_seq_length = min(model.max_seq_length, position_limit(loaded.model) or unstated)
    for module in model if options.pooling else ():
        if hasattr(module, "pooling_mode"):
            module.pooling_mode = "lasttoken" if options.pooling == "last" else options.pooling
    if not stored:
        return model.to(torch.float32), contextlib.nullcontext
    return model, StreamedWeights(model, stored).reading
