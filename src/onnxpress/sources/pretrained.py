"""A Hugging Face checkpoint as a source."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
import transformers

from onnxpress.errors import OnnxpressError, first_line
from onnxpress.graph.ports import BATCH, LENGTH, InputSpec
from onnxpress.graph.tensors import Array
from onnxpress.samples.sample import Kind
from onnxpress.sources.detection import class_names, has_independent_labels, write_config
from onnxpress.sources.heads import ImageEmbedder, Named, NoPoolerError, TextEmbedder
from onnxpress.sources.hub import Checkpoint, read_json
from onnxpress.sources.pooling import copy_sentence_files, sentence_modules
from onnxpress.sources.preprocessors import Preprocessor, image_preprocessor, text_preprocessor
from onnxpress.sources.source import DEFAULT_OPSET, Source
from onnxpress.sources.torch_export import TorchRunner, check_opset, quiet
from onnxpress.tasks.encoding.text import TextEncoder
from onnxpress.tasks.frontend import Frontend
from onnxpress.tasks.task import Task, Tensors

_TRACED_LENGTHS = {BATCH: 3, LENGTH: 7}


def open_pretrained(checkpoint: Checkpoint, task: Task) -> Source:
    request, folder = checkpoint.request, checkpoint.folder
    config, opset = read_json(folder / "config.json"), request.opset or DEFAULT_OPSET
    labels = class_names(request, task, config)
    check_opset(opset)
    checkpoint.fetch_weights()
    model, untrained = _load(checkpoint, task)
    if task.kind is Kind.IMAGE:
        preprocessor = image_preprocessor(checkpoint)
        inputs = [InputSpec("pixel_values", np.dtype(np.float32), (BATCH, *preprocessor.image_shape))]
    else:
        preprocessor = text_preprocessor(checkpoint, model, task)
        inputs = _text_inputs(model, preprocessor)
    example = {spec.name: _ones(spec) for spec in inputs}
    runner, notes = _runner(checkpoint, task, model, inputs, example)
    if not _is_trained(runner, example):
        raise OnnxpressError(
            f"{request.model} has no weights for {', '.join(sorted(untrained)[:6])}, which {task.name} needs, so "
            "they would be random. Use a checkpoint that was trained for this task, or another --task."
        )

    def export() -> ir.Model:
        # Eager attention is plain products and a softmax. The original is timed with its own default.
        implementation = model.config._attn_implementation
        with quiet():
            model.set_attn_implementation("eager")
            try:
                return runner.export(example, opset)
            finally:
                model.set_attn_implementation(implementation)

    def save_files(bundle: Path) -> None:
        write_config(bundle, config, labels)
        preprocessor.save(bundle)
        if task.name == "feature-extraction" and request.pooling is None:
            copy_sentence_files(folder, bundle)

    frontend = Frontend(task, preprocessor.encoder, labels, has_independent_labels(config))
    size = _size(runner, example)
    return Source(
        checkpoint.name, checkpoint.revision, frontend, inputs, task.outputs, size, runner, export, save_files, notes
    )


def _load(checkpoint: Checkpoint, task: Task) -> tuple[Any, set[str]]:
    """The model, and the parameters that the checkpoint lacks. Those hold NaN, so that any use of them shows."""
    request, config = checkpoint.request, read_json(checkpoint.folder / "config.json")
    loader = getattr(transformers, task.auto_class)
    architecture = str((config.get("architectures") or [""])[0])
    if architecture.endswith("VisionModelWithProjection"):  # AutoModel would leave the projection out
        loader = getattr(transformers, architecture, loader)
    if (
        "auto_map" in config
        and config.get("model_type") not in transformers.CONFIG_MAPPING
        and not request.trust_remote_code
    ):
        raise OnnxpressError(f"{request.model} needs code of its own. If you trust it, pass --trust-remote-code.")
    transformers.utils.logging.disable_progress_bar()
    try:
        with quiet():
            model, report = loader.from_pretrained(
                checkpoint.folder,
                dtype=torch.float32,
                trust_remote_code=request.trust_remote_code,
                use_safetensors=None if request.allow_pickle else True,
                output_loading_info=True,
            )
    except Exception as error:  # a damaged checkpoint can fail anywhere
        raise OnnxpressError(
            f"Transformers cannot load {request.model} for {task.name}: {first_line(error)} "
            "Check that its files are whole and that the --task fits it."
        ) from error
    if getattr(model.config, "use_cache", False):
        model.config.use_cache = False
    parameters = dict(model.named_parameters())
    untrained = set(report["missing_keys"]) & set(parameters)
    for name in untrained:
        parameters[name].data.fill_(float("nan"))
    return model, untrained


def _text_inputs(model: Any, preprocessor: Preprocessor) -> list[InputSpec]:
    assert isinstance(preprocessor.encoder, TextEncoder)
    types = getattr(model.config, "type_vocab_size", 0)
    limits = {"input_ids": model.get_input_embeddings().num_embeddings, "attention_mask": None}
    if types > 1 and "token_type_ids" in inspect.signature(model.forward).parameters:
        limits["token_type_ids"] = types
    return [InputSpec(name, np.dtype(np.int64), (BATCH, LENGTH), limit) for name, limit in limits.items()]


def _runner(
    checkpoint: Checkpoint, task: Task, model: Any, inputs: list[InputSpec], example: Tensors
) -> tuple[TorchRunner, tuple[str, ...]]:
    pooling = checkpoint.request.pooling

    def runner(module: torch.nn.Module) -> TorchRunner:
        return TorchRunner(module, inputs, task.outputs)

    if task.name == "feature-extraction":
        modes, after = sentence_modules(checkpoint.folder, checkpoint.request.allow_pickle)
        chosen = [pooling] if pooling else modes or ["mean"]
        assumed = "The model names no pooling, so sentence_embedding is the mean of its tokens; see --pooling."
        return runner(TextEmbedder(model, chosen, after)), () if pooling or modes else (assumed,)
    if task.name == "image-feature-extraction":
        first_choice = runner(ImageEmbedder(model, pooling or "pooler"))
        if pooling or _has_pooler(lambda: _is_trained(first_choice, example)):
            return first_choice, ()
        assumed = "The model has no trained pooler, so image_embeds is its first token; see --pooling."
        return runner(ImageEmbedder(model, "cls")), (assumed,)
    if pooling:
        raise OnnxpressError(f"{task.name} makes no embedding to pool. Leave out --pooling.")
    return runner(Named(model, task.outputs)), ()


def _ones(spec: InputSpec) -> Array:
    return np.ones([dim if isinstance(dim, int) else _TRACED_LENGTHS[dim] for dim in spec.shape], spec.dtype)


def _has_pooler(is_trained: Callable[[], bool]) -> bool:
    try:
        return is_trained()
    except NoPoolerError:
        return False


def _is_trained(runner: TorchRunner, example: Tensors) -> bool:
    return not any(np.isnan(array).any() for array in runner(_first_row(example)).values())


def _first_row(example: Tensors) -> Tensors:
    return {name: array[:1] for name, array in example.items()}


def _size(runner: TorchRunner, example: Tensors) -> int:
    """The bytes of the parameters in the modules that run: a text tower that is never called does not count."""
    used: dict[int, int] = {}

    def note(module: torch.nn.Module, arguments: object) -> None:
        inner = isinstance(module, torch.nn.MultiheadAttention)  # it reads its child's weights without calling it
        used.update({id(item): item.nbytes for item in module.parameters(recurse=inner)})

    hooks = [module.register_forward_pre_hook(note) for module in runner.module.modules()]
    try:
        runner(_first_row(example))
    finally:
        for hook in hooks:
            hook.remove()
    return sum(used.values())
