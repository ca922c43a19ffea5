"""Answers from sentence-transformers, which loads the model's folder by itself, independently of our export."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import torch

from onnxpress.call import Call
from onnxpress.export.checkpoints.heads import is_causal
from onnxpress.export.checkpoints.loading import Loaded
from onnxpress.export.checkpoints.safetensors_index import stored_floats
from onnxpress.export.checkpoints.streamed_weights import StreamedWeights, commonest_type
from onnxpress.export.libraries.pipelines import pipeline_library, pooled_library
from onnxpress.export.libraries.preprocessing import text_library
from onnxpress.export.libraries.raw_inputs import library_tokenizer, stated_length, usable_length
from onnxpress.export.preprocessors import has_tokenizer, load_tokenizer
from onnxpress.export.sentence_folder import CROSS_ENCODER, DENSE, MODULES, SentenceFolder, library_mode
from onnxpress.export.source import Library
from onnxpress.results import Label, Prediction
from onnxpress.runtime.processors.processor import Processor
from onnxpress.runtime.sample import Sample
from onnxpress.runtime.tasks import feature_extraction, text_ranking
from onnxpress.runtime.tensors import Runner

Keywords = dict[str, Any]


def sentence_library(loaded: Loaded, sentence: SentenceFolder | None, processor: Processor) -> Library | str:
    options, embeds = loaded.checkpoint.options, processor.task is feature_extraction.TASK
    is_pooled = sentence is not None and any(step.kind == "Pooling" for step in sentence.steps)
    if options.pooling == "pooler" or (embeds and loaded.checkpoint.tokenizer):
        return text_library(library_tokenizer(loaded), processor)
    if embeds and (sentence is None or not (is_pooled or sentence.feature == "sentence_embedding")):
        return pooled_library(loaded, options.pooling or ("last" if is_causal(loaded.model) else "mean"))
    has_several = not (sentence and sentence.steps) and loaded.model.config.num_labels > 1
    has_idle_template = sentence is None and library_tokenizer(loaded).chat_template
    if processor.task is text_ranking.TASK and (has_several or has_idle_template or loaded.checkpoint.tokenizer):
        return pipeline_library(loaded, processor)

    def embed(model: Any, samples: Sequence[Sample], keywords: Keywords) -> list[Prediction]:
        return [Prediction(vector=tuple(row)) for row in model.encode([s.text for s in samples], **keywords)]

    def score(model: Any, samples: Sequence[Sample], keywords: Keywords) -> list[Prediction]:
        is_softmax = processor.settings.activation is None
        rows = model.predict([(s.text, s.text_pair) for s in samples], apply_softmax=is_softmax, **keywords)
        if processor.task is text_ranking.TASK:
            return [Prediction(score=float(row)) for row in rows]
        return [Prediction(labels=tuple(map(Label, processor.labels, row.tolist()))) for row in rows]

    if embeds:
        return around_model(loaded, DENSE, "encode", embed)
    return dataclasses.replace(around_model(loaded, CROSS_ENCODER, "predict", score), suited=_as_pair)


def _as_pair(sample: Sample) -> Sample:
    return sample if sample.text_pair else Sample("What is this about?", sample.text)


def around_model(
    loaded: Loaded, kind: str, method: str, ask: Callable[[Any, Sequence[Sample], Keywords], list[Prediction]]
) -> Library:
    """Load the model as the library's class `kind`. `ask` calls its `method` with the keywords that it is given."""
    model, reading = _load(loaded, kind)

    def answer(samples: Sequence[Sample], call: Call, original: Runner) -> list[Prediction]:
        keywords = {"batch_size": call.batch_size, "prompt_name": call.prompt_name, "show_progress_bar": False}
        with reading:
            return ask(model, samples, keywords)

    return Library(f"sentence-transformers' {method}", answer, max_length=stated_length(model.max_seq_length))


def _load(loaded: Loaded, kind: str) -> tuple[Any, Any]:
    """Load the model in sentence-transformers. Return it, and the context to run it in."""
    import sentence_transformers  # it takes seconds to import

    options, folder, adapter = loaded.checkpoint.options, loaded.checkpoint.folder, loaded.checkpoint.adapter
    # The library loads an adapter that it saved itself. One that PEFT saved is put into the base model's modules below.
    is_own_adapter = (
        adapter is not None and adapter.own.has_file(MODULES) and not adapter.own.has_file("model.safetensors")
    )
    if adapter is not None:
        folder = adapter.own.folder if is_own_adapter else adapter.base.folder
    head = {"num_labels": loaded.model.config.num_labels} if adapter and kind == CROSS_ENCODER else {}
    stored = stored_floats(folder) if loaded.streamed else []
    model = getattr(sentence_transformers, kind)(
        str(folder),
        device="cpu",
        local_files_only=True,
        trust_remote_code=options.trust_remote_code,
        prompts=dict(options.prompts or {}),
        default_prompt_name=options.prompt_name,
        model_kwargs={"dtype": commonest_type(stored), "use_safetensors": None if options.allow_pickle else True},
        **head,
    )
    length = model.max_seq_length
    if adapter is not None and not is_own_adapter:
        model[0].model = loaded.model
        if has_tokenizer(adapter.own.folder):
            model[0].processor = load_tokenizer(adapter.own)
    model.max_seq_length = usable_length(loaded, length)
    for module in model:
        if options.pooling and hasattr(module, "pooling_mode"):
            module.pooling_mode = library_mode(options.pooling)
    if not stored:
        return model.to(torch.float32), contextlib.nullcontext()
    return model, StreamedWeights(model, stored)
