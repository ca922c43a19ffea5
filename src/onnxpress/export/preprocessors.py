"""A checkpoint's tokenizer or image processor, in the form that runs without Transformers."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from onnxpress.errors import OnnxpressError, first_line
from onnxpress.export.checkpoints.quirks import token_table
from onnxpress.export.folder import ProcessorFiles
from onnxpress.export.hub import Checkpoint
from onnxpress.export.image_settings import matching_settings, needs_torchvision, unchecked_settings
from onnxpress.export.tracing.runner import quiet
from onnxpress.graph.ports import BATCH, InputSpec
from onnxpress.json_files import read_json, read_settings
from onnxpress.runtime.processors.tokenization import USUAL_MAX_LENGTH, TextSettings
from onnxpress.runtime.tasks.task import Task

_VOCABULARY_FILES = ("tokenizer.json", "vocab.*", "*.model")
_NO_LIMIT = 1_000_000  # Transformers gives 1e30 for a maximum length that it does not know


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    name, folder = checkpoint.options.model, checkpoint.folder
    # Without these files Transformers makes up a tokenizer that knows no words.
    if not any(file for pattern in _VOCABULARY_FILES for file in folder.glob(pattern)):
        raise OnnxpressError(f"{name} has no tokenizer. Save it beside the model with `tokenizer.save_pretrained`.")
    tokenizer = load_processor(checkpoint, transformers.AutoTokenizer, "tokenizer")
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise OnnxpressError(f"The tokenizer of {name} cannot be saved as tokenizer.json, which a bundle needs.")
    return tokenizer


def text_preprocessor(checkpoint: Checkpoint, model: Any, task: Task) -> ProcessorFiles:
    return tokenizer_preprocessor(checkpoint, task, position_limit(model), getattr(model.config, "pad_token_id", None))


def tokenizer_preprocessor(
    checkpoint: Checkpoint, task: Task, positions: int | None, model_pad_id: int | None
) -> ProcessorFiles:
    folder, tokenizer = checkpoint.folder, load_tokenizer(checkpoint)
    sentence = _sentence_settings(folder / "sentence_bert_config.json", task)
    prompts = _sentence_settings(folder / "config_sentence_transformers.json", task)
    limits = [sentence.get("max_seq_length"), tokenizer.model_max_length, positions]
    settings = TextSettings(
        int(min((limit for limit in limits if limit and limit < _NO_LIMIT), default=USUAL_MAX_LENGTH)),
        (model_pad_id or 0) if tokenizer.pad_token_id is None else tokenizer.pad_token_id,
        tokenizer.padding_side == "left",
        tokenizer.mask_token,
        bool(sentence.get("do_lower_case")),
        (prompts.get("prompts") or {}).get(prompts.get("default_prompt_name"), ""),
        model_max_length=positions,
    )
    tokenizer.model_max_length = settings.max_length
    return ProcessorFiles(tokenizer.save_pretrained, settings)


def _sentence_settings(path: Path, task: Task) -> dict[str, Any]:
    return read_settings(path) if task.name == "feature-extraction" else {}


def position_limit(model: Any) -> int | None:
    limit: int | None = getattr(model.config, "max_position_embeddings", None)
    for module in model.modules():
        # Some models number positions from just after their padding id.
        is_table = getattr(module, "padding_idx", None) is not None and module is not token_table(model)
        if (
            limit
            and is_table
            and isinstance(weight := getattr(module, "weight", None), torch.Tensor)
            and len(weight) == limit
        ):
            return limit - int(module.padding_idx) - 1
    return limit if limit and limit > 0 else None


def image_preprocessor(checkpoint: Checkpoint) -> ProcessorFiles:
    name, folder = checkpoint.options.model, checkpoint.folder
    if needs_torchvision(folder):
        settings = unchecked_settings(read_json(folder / "preprocessor_config.json"), name)
    else:
        processor = load_processor(checkpoint, transformers.AutoImageProcessor, "image processor")
        config = read_settings(folder / "config.json")  # a module has none
        settings = matching_settings(processor, name, config.get("image_size"))
    pixels = InputSpec("pixel_values", np.dtype(np.float32), (BATCH, *settings.shape))
    return ProcessorFiles(settings.save, inputs=(pixels,), notes=settings.notes)


def load_processor(checkpoint: Checkpoint, loader: Any, what: str) -> Any:
    try:
        with quiet():
            return loader.from_pretrained(checkpoint.folder, trust_remote_code=checkpoint.options.trust_remote_code)
    except Exception as error:  # damaged files can fail anywhere
        raise OnnxpressError(
            f"Cannot load the {what} of {checkpoint.options.model}: {first_line(error)} "
            "Save it beside the model with `save_pretrained`."
        ) from error
