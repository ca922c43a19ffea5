"""A Hugging Face checkpoint as a source."""

from __future__ import annotations

import inspect
from pathlib import Path
from typing import Any

import numpy as np
import torch

from onnxpress.errors import OnnxpressError
from onnxpress.graph.ports import BATCH, LENGTH, InputSpec
from onnxpress.graph.tensors import Array
from onnxpress.json_files import read_json
from onnxpress.samples.sample import Kind
from onnxpress.sources.checkpoints.assembly import Parts
from onnxpress.sources.checkpoints.heads import ImageEmbedder, Named, NoPoolerError, TextEmbedder, is_causal
from onnxpress.sources.checkpoints.loading import Loaded, load_model
from onnxpress.sources.checkpoints.pooling import sentence_modules, write_sentence_files
from onnxpress.sources.checkpoints.quirks import id_limit, refusing_switches
from onnxpress.sources.config import class_names, with_common_sizes, write_config
from onnxpress.sources.hub import Checkpoint
from onnxpress.sources.preprocessors import Preprocessor, image_preprocessor, text_preprocessor
from onnxpress.sources.source import Source
from onnxpress.sources.tracing.runner import TorchRunner
from onnxpress.tasks.frontend import Frontend
from onnxpress.tasks.task import Task, Tensors, has_independent_labels

_TRACED_LENGTHS = {BATCH: 3, LENGTH: 7}


def open_pretrained(checkpoint: Checkpoint, task: Task) -> Source:
    class_names(checkpoint.request, task, read_json(checkpoint.folder / "config.json"))  # before the download
    loaded = load_model(checkpoint, task)
    if task.kind is Kind.IMAGE:
        preprocessor = image_preprocessor(checkpoint)
        inputs = [InputSpec("pixel_values", np.dtype(np.float32), (BATCH, *preprocessor.image_shape))]
    else:
        preprocessor = text_preprocessor(checkpoint, loaded.model, task)
        inputs = text_inputs(loaded.model)
    with refusing_switches(loaded.model, checkpoint.request.model):
        runner, notes = _runner(loaded, inputs)
        return as_source(loaded, runner, preprocessor, (*notes, *preprocessor.notes))


def as_source(loaded: Loaded, runner: TorchRunner, preprocessor: Preprocessor, notes: tuple[str, ...]) -> Source:
    checkpoint, task = loaded.checkpoint, loaded.task
    config = read_json(checkpoint.folder / "config.json")
    labels = class_names(checkpoint.request, task, config)

    def save_files(bundle: Path) -> None:
        write_config(bundle, with_common_sizes(config, loaded.model.config), labels)
        preprocessor.save(bundle)
        if task.name == "feature-extraction":
            request, width = checkpoint.request, loaded.model.config.hidden_size
            usual = _usual_pooling(loaded.model)[0]
            write_sentence_files(checkpoint.folder, bundle, request.pooling, usual, width, request.allow_pickle)

    frontend = Frontend(task, preprocessor.encoder, labels, has_independent_labels(config))
    return Parts(frontend, runner, traced_example(runner), save_files, notes).as_source(loaded)


def text_inputs(model: Any) -> list[InputSpec]:
    types = getattr(model.config, "type_vocab_size", 0)
    limits = {"input_ids": id_limit(model), "attention_mask": None}
    if types > 1 and "token_type_ids" in inspect.signature(model.forward).parameters:
        limits["token_type_ids"] = types
    return [InputSpec(name, np.dtype(np.int64), (BATCH, LENGTH), limit) for name, limit in limits.items()]


def traced_example(runner: TorchRunner) -> Tensors:
    return {spec.name: _ones(spec) for spec in runner.inputs}


def _runner(loaded: Loaded, inputs: list[InputSpec]) -> tuple[TorchRunner, tuple[str, ...]]:
    model, task, request = loaded.model, loaded.task, loaded.checkpoint.request

    def runner(module: torch.nn.Module) -> TorchRunner:
        return TorchRunner(module, inputs, task.outputs)

    if task.name == "feature-extraction":
        modes, after = sentence_modules(loaded.checkpoint.folder, request.allow_pickle)
        usual, words = _usual_pooling(model)
        chosen = [request.pooling] if request.pooling else modes or [usual]
        assumed = f"The model names no pooling, so sentence_embedding is {words}; see --pooling."
        return runner(TextEmbedder(model, chosen, after)), () if request.pooling or modes else (assumed,)
    if task.name == "image-feature-extraction":
        if request.pooling == "last":
            raise OnnxpressError("An image has no last token. Use --pooling cls, mean or pooler.")
        first_choice = runner(ImageEmbedder(model, request.pooling or "pooler"))
        if request.pooling or _has_pooler(loaded, first_choice):
            return first_choice, ()
        assumed = (
            "The model has no trained pooler, so image_embeds is its first token or its map's mean; see --pooling."
        )
        return runner(ImageEmbedder(model, "cls or mean")), (assumed,)
    return runner(Named(model, task.outputs)), ()


def _usual_pooling(model: Any) -> tuple[str, str]:
    return ("last", "its last token") if is_causal(model) else ("mean", "the mean of its tokens")


def _ones(spec: InputSpec) -> Array:
    return np.ones([dim if isinstance(dim, int) else _TRACED_LENGTHS.get(dim, 5) for dim in spec.shape], spec.dtype)


def _has_pooler(loaded: Loaded, runner: TorchRunner) -> bool:
    try:
        return loaded.is_trained(runner, traced_example(runner))
    except NoPoolerError:
        return False
