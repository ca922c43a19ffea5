"""Export a text and image dual encoder, such as CLIP. Its padding and its scoring are found by running it."""

from __future__ import annotations

import dataclasses
import functools
from typing import Any

import numpy as np
import transformers

from onnxpress.errors import OnnxpressError
from onnxpress.export.checkpoints.assembly import Parts, trial_processor
from onnxpress.export.checkpoints.heads import Named
from onnxpress.export.checkpoints.loading import load_model
from onnxpress.export.hub import Checkpoint
from onnxpress.export.libraries.pipelines import zero_shot_library
from onnxpress.export.preprocessors import image_preprocessor, load_processor
from onnxpress.export.tracing.runner import TorchRunner
from onnxpress.graph.ports import BATCH, LENGTH, InputSpec
from onnxpress.runtime.processors.candidates import default_candidates
from onnxpress.runtime.processors.processor import Task
from onnxpress.runtime.processors.tokenization import TextSettings
from onnxpress.runtime.tasks.zero_shot_image_classification import ZeroShotProcessor
from onnxpress.runtime.tensors import Tensors

_IMAGES = "image_batch_size"
_PROBES = ("a dog", "two old boats in a harbour", "snow")
_TRACED_IMAGES = 2  # differs from the number of texts, so that tracing keeps the two axes apart
_SAME_EMBEDDING = 1e-4  # in each element of a unit vector
_LEAST_OFFSET = 0.05


def parts(checkpoint: Checkpoint, task: Task) -> Parts:
    labels = default_candidates(task.kind, checkpoint.options.labels)
    loaded = load_model(checkpoint, task)
    model, images, tokenizer = loaded.model, image_preprocessor(checkpoint), _tokenizer(checkpoint)
    settings, vocabulary = _text_settings(tokenizer, model), model.config.get_text_config().vocab_size
    files = images.with_text(settings).and_then(tokenizer.save_pretrained)

    def inputs_at(length: int | str) -> list[InputSpec]:
        inputs = [InputSpec("input_ids", np.dtype(np.int64), (BATCH, length), vocabulary)]
        if "attention_mask" in tokenizer.model_input_names:
            inputs.append(InputSpec("attention_mask", np.dtype(np.int64), (BATCH, length)))
        return inputs + [dataclasses.replace(spec, shape=(_IMAGES, *spec.shape[1:])) for spec in images.inputs]

    def example(length: int | str, images: int) -> Tensors:
        processor: ZeroShotProcessor = trial_processor(loaded, files, inputs_at(length))
        return processor.dummy_feed(images, _PROBES)

    run = loaded.running(TorchRunner(Named(model, task.outputs), inputs_at(LENGTH), task.outputs))
    short, full = (run(example(length, 1)) for length in (LENGTH, settings.max_length))
    reads_padding = np.abs(short["text_embeds"] - full["text_embeds"]).max() > _SAME_EMBEDDING
    length = settings.max_length if reads_padding else LENGTH
    network = loaded.network(Named(model, task.outputs), inputs_at(length), example(length, _TRACED_IMAGES))
    config = {"problem_type": "multi_label_classification"} if _has_offset(full) else {}
    return Parts(loaded, network, files, functools.partial(zero_shot_library, tokenizer=tokenizer), labels, config)


def _tokenizer(checkpoint: Checkpoint) -> Any:
    """Load the model's tokenizer, or a generic one from tokenizer.json if its class fails or has no fast backend."""
    has_json = (checkpoint.folder / "tokenizer.json").is_file()
    if has_json or any(checkpoint.folder.glob("vocab.*")):
        try:
            tokenizer = load_processor(checkpoint, transformers.AutoTokenizer, "tokenizer")
        except OnnxpressError:  # its class may need a library that is not installed
            if not has_json:
                raise
        else:
            if hasattr(tokenizer, "backend_tokenizer"):
                return tokenizer
    if not has_json:
        raise OnnxpressError(f"{checkpoint.options.model} has no tokenizer.json. Save one beside the model.")
    return load_processor(checkpoint, transformers.TokenizersBackend, "tokenizer")


def _text_settings(tokenizer: Any, model: Any) -> TextSettings:
    config = model.config.get_text_config()
    pad_id = next((id for id in (tokenizer.pad_token_id, config.pad_token_id) if id is not None), 0)
    length = int(min(tokenizer.model_max_length, config.max_position_embeddings))
    return TextSettings(length, pad_id, tokenizer.padding_side == "left")


def _has_offset(outputs: Tensors) -> bool:
    """Whether logits are scaled cosines plus a bias, as in SigLIP. Only a sigmoid loss trains such a bias."""
    cosines = (outputs["image_embeds"] @ outputs["text_embeds"].T).ravel().astype(np.float64)
    if not np.isfinite(cosines).all():  # a line cannot be fitted through NaN
        return False
    _, offset = np.polyfit(cosines, outputs["logits_per_image"].ravel(), 1)
    return bool(abs(offset) > _LEAST_OFFSET)
