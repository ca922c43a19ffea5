"""Convert a checkpoint's tokenizer or image processor to files and settings that run without Transformers."""

from __future__ import annotations

import dataclasses
import inspect
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers

from onnxpress.errors import OnnxpressError, first_line, quiet
from onnxpress.export.checkpoints.quirks import id_limit, reads_end_token, token_table
from onnxpress.export.folder import ProcessorFiles
from onnxpress.export.hub import Checkpoint
from onnxpress.export.image_settings import matching_settings, needs_torchvision, unchecked_settings
from onnxpress.export.sentence_folder import SentenceFolder
from onnxpress.graph.ports import BATCH, LENGTH, InputSpec
from onnxpress.json_files import read_json, read_settings
from onnxpress.runtime.processors.processor import Task
from onnxpress.runtime.processors.tokenization import NO_LIMIT, USUAL_MAX_LENGTH, TextSettings

_VOCABULARY_FILES = ("tokenizer.json", "vocab.*", "*.model")


def has_tokenizer(folder: Path) -> bool:
    return any(file for pattern in _VOCABULARY_FILES for file in folder.glob(pattern))


def load_tokenizer(checkpoint: Checkpoint) -> Any:
    checkpoint = checkpoint.tokenizer or checkpoint
    name = checkpoint.options.model
    if not has_tokenizer(checkpoint.folder):  # Transformers would make up a tokenizer that knows no words
        raise OnnxpressError(f"{name} has no tokenizer. Name the one that it was trained with in --tokenizer.")
    tokenizer = load_processor(checkpoint, transformers.AutoTokenizer, "tokenizer")
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise OnnxpressError(f"The tokenizer of {name} cannot be saved as tokenizer.json, which a bundle needs.")
    return tokenizer


def text_preprocessor(
    checkpoint: Checkpoint, model: Any, task: Task, sentence: SentenceFolder | None = None
) -> ProcessorFiles:
    """Return the tokenizer's files and the inputs that it makes for `model`. `sentence` may override its settings."""
    tokenizer = load_tokenizer(checkpoint)
    if checkpoint.tokenizer is not None:
        refuse_larger_tokenizer(tokenizer, id_limit(model), "model")
    for name, value in sentence.tokenizer.items() if sentence else ():
        setattr(tokenizer, name, value)
    files = tokenizer_preprocessor(tokenizer, task, position_limit(model), getattr(model.config, "pad_token_id", None))
    return dataclasses.replace(files, inputs=_text_inputs(model, tokenizer))


def _text_inputs(model: Any, tokenizer: Any) -> tuple[InputSpec, ...]:
    types = getattr(model.config, "type_vocab_size", 0)
    limits = {"input_ids": id_limit(model), "attention_mask": None}
    gives_types = "token_type_ids" in tokenizer.model_input_names
    if gives_types and types > 1 and "token_type_ids" in inspect.signature(model.forward).parameters:
        limits["token_type_ids"] = types
    ids, *others = (InputSpec(name, np.dtype(np.int64), (BATCH, LENGTH), limit) for name, limit in limits.items())
    return (dataclasses.replace(ids, last=model.config.eos_token_id) if reads_end_token(model) else ids, *others)


def refuse_larger_tokenizer(tokenizer: Any, rows: int | None, owner: str) -> None:
    if rows is not None and len(tokenizer) > rows:
        raise OnnxpressError(
            f"The tokenizer has {len(tokenizer):,} tokens, and the {owner}'s table only {rows:,}. "
            "Give the --tokenizer that it was trained with."
        )


def tokenizer_preprocessor(
    tokenizer: Any, task: Task, positions: int | None, model_pad_id: int | None
) -> ProcessorFiles:
    limits = [limit for limit in (tokenizer.model_max_length, positions) if limit and limit < NO_LIMIT]
    tokenizer.model_max_length = int(min(limits, default=USUAL_MAX_LENGTH))
    if task.reads_offsets:
        tokenizer.truncation_side = tokenizer.padding_side = "right"
    settings = TextSettings(
        tokenizer.model_max_length,
        (model_pad_id or 0) if tokenizer.pad_token_id is None else tokenizer.pad_token_id,
        tokenizer.padding_side == "left",
        tokenizer.mask_token,
        model_max_length=positions,
        truncate_left=tokenizer.truncation_side == "left",
        spaces_start_words=not getattr(tokenizer.backend_tokenizer.model, "continuing_subword_prefix", None),
    )
    return ProcessorFiles(tokenizer.save_pretrained, settings)


def with_chat_template(text: TextSettings, tokenizer: Any) -> TextSettings:
    template = tokenizer.chat_template
    template = template.get("default") if isinstance(template, dict) else template
    variables = {**tokenizer.special_tokens_map, **text.chat_variables}
    if not template:
        return dataclasses.replace(text, chat_template=None, chat_variables={})
    guarded = _control_tokens(tokenizer, template) if tokenizer.sanitize_control_tokens else ()
    return dataclasses.replace(text, chat_template=template, chat_variables=variables, control_tokens=guarded)


def _control_tokens(tokenizer: Any, template: str) -> tuple[str, ...]:
    """Return the special tokens and the listed control tokens; without a list, the added tokens in `template`."""
    listed = tokenizer.chat_control_tokens

    def is_control(token: str) -> bool:
        return token in template and not token.isspace() if listed is None else token in listed

    added = tokenizer.added_tokens_decoder.values()
    return tuple(token.content for token in added if token.special or is_control(token.content))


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
        return unchecked_settings(read_json(folder / "preprocessor_config.json"), name).files()
    processor = load_processor(checkpoint, transformers.AutoImageProcessor, "image processor")
    config = read_settings(folder / "config.json")  # a module has none
    return matching_settings(processor, name, config.get("image_size")).files()


def load_processor(checkpoint: Checkpoint, loader: Any, what: str, **settings: object) -> Any:
    try:
        with quiet():
            return loader.from_pretrained(
                checkpoint.folder, trust_remote_code=checkpoint.options.trust_remote_code, **settings
            )
    except Exception as error:  # damaged files can fail anywhere
        raise OnnxpressError(
            f"Cannot load the {what} of {checkpoint.options.model}: {first_line(error)} "
            "Save it beside the model with `save_pretrained`."
        ) from error
