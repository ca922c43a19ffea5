"""Export a text or image encoder with its task's head, such as a classifier or a tagger."""

from __future__ import annotations

import dataclasses
import inspect
from typing import Any

import numpy as np
import torch

from onnxpress.errors import OnnxpressError
from onnxpress.export.checkpoints.assembly import Parts
from onnxpress.export.checkpoints.heads import ImageEmbedder, NoPoolerError, reads_end_token, task_head
from onnxpress.export.checkpoints.loading import Loaded, load_model, traced_example
from onnxpress.export.checkpoints.quirks import id_limit
from onnxpress.export.folder import ProcessorFiles
from onnxpress.export.hub import Checkpoint
from onnxpress.export.preprocessors import image_preprocessor, text_preprocessor
from onnxpress.export.tracing.runner import TorchRunner
from onnxpress.graph.ports import BATCH, LENGTH, InputSpec
from onnxpress.runtime.processors.processor import Task
from onnxpress.runtime.sample import Kind


def parts(checkpoint: Checkpoint, task: Task) -> Parts:
    loaded = load_model(checkpoint, task)
    model = loaded.model
    files = image_preprocessor(checkpoint) if task.kind is Kind.IMAGE else text_preprocessor(checkpoint, model, task)
    runner, notes = _runner(loaded, list(files.inputs) or text_inputs(model, files))
    return Parts(loaded, loaded.network(runner), files.noting(*notes))


def text_inputs(model: Any, files: ProcessorFiles) -> list[InputSpec]:
    types = getattr(model.config, "type_vocab_size", 0)
    limits = {"input_ids": id_limit(model), "attention_mask": None}
    if files.token_types and types > 1 and "token_type_ids" in inspect.signature(model.forward).parameters:
        limits["token_type_ids"] = types
    ids, *others = (InputSpec(name, np.dtype(np.int64), (BATCH, LENGTH), limit) for name, limit in limits.items())
    return [dataclasses.replace(ids, last=model.config.eos_token_id) if reads_end_token(model) else ids, *others]


def _runner(loaded: Loaded, inputs: list[InputSpec]) -> tuple[TorchRunner, tuple[str, ...]]:
    model, task, options = loaded.model, loaded.task, loaded.checkpoint.options

    def runner(module: torch.nn.Module) -> TorchRunner:
        return TorchRunner(module, inputs, task.outputs)

    if task.pools:
        if options.pooling == "last":
            raise OnnxpressError("An image has no last token. Use --pooling cls, mean or pooler.")
        first_choice = runner(ImageEmbedder(model, options.pooling or "pooler"))
        if options.pooling or _has_pooler(loaded, first_choice):
            return first_choice, ()
        assumed = (
            "The model has no trained pooler, so image_embeds is its first token or its map's mean; see --pooling."
        )
        return runner(ImageEmbedder(model, "cls or mean")), (assumed,)
    return runner(task_head(model, task.outputs)), ()


def _has_pooler(loaded: Loaded, runner: TorchRunner) -> bool:
    try:
        return loaded.is_trained(runner, traced_example(runner))
    except NoPoolerError:
        return False
