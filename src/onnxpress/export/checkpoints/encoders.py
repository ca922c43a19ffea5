"""Export a text or image encoder with its task's head, such as a classifier or a tagger."""

from __future__ import annotations

from collections.abc import Sequence

from onnxpress.errors import OnnxpressError
from onnxpress.export.checkpoints.assembly import Parts
from onnxpress.export.checkpoints.heads import ImageEmbedder, NoPoolerError, task_head
from onnxpress.export.checkpoints.loading import Loaded, load_model, traced_example
from onnxpress.export.hub import Checkpoint
from onnxpress.export.preprocessors import image_preprocessor, text_preprocessor
from onnxpress.export.tracing.runner import TorchRunner
from onnxpress.graph.ports import InputSpec
from onnxpress.runtime.processors.processor import Task
from onnxpress.runtime.sample import Kind


def parts(checkpoint: Checkpoint, task: Task) -> Parts:
    loaded = load_model(checkpoint, task)
    model = loaded.model
    files = image_preprocessor(checkpoint) if task.kind is Kind.IMAGE else text_preprocessor(checkpoint, model, task)
    module, notes = _image_embedder(loaded, files.inputs) if task.pools else (task_head(model, task.outputs), ())
    return Parts(loaded, loaded.network(module, files.inputs), files.noting(*notes))


def _image_embedder(loaded: Loaded, inputs: Sequence[InputSpec]) -> tuple[ImageEmbedder, tuple[str, ...]]:
    pooling = loaded.checkpoint.options.pooling
    if pooling == "last":
        raise OnnxpressError("An image has no last token. Use --pooling cls, mean or pooler.")
    first_choice = ImageEmbedder(loaded.model, pooling or "pooler")
    if pooling or _has_pooler(loaded, TorchRunner(first_choice, inputs, loaded.task.outputs)):
        return first_choice, ()
    assumed = "The model has no trained pooler, so image_embeds is its first token or its map's mean; see --pooling."
    return ImageEmbedder(loaded.model, "cls or mean"), (assumed,)


def _has_pooler(loaded: Loaded, runner: TorchRunner) -> bool:
    try:
        return loaded.is_trained(runner, traced_example(runner))
    except NoPoolerError:
        return False
