"""Load images and tokenizers as a library does. To be an independent reference, this uses none of our preprocessing."""

from __future__ import annotations

import os
from typing import Any

import torch
import transformers.image_utils
from PIL.Image import Image

from onnxpress.export.checkpoints.loading import Loaded
from onnxpress.export.preprocessors import load_tokenizer
from onnxpress.runtime.processors.tokenization import NO_LIMIT
from onnxpress.runtime.sample import Sample

_MOST_RESERVED_POSITIONS = 8


def library_image(sample: Sample) -> Image:
    given = sample.image
    image: Image = transformers.image_utils.load_image(os.fspath(given) if isinstance(given, os.PathLike) else given)
    return image


def stated_length(length: int | None) -> int | None:
    return int(length) if length and 0 < length < NO_LIMIT else None


def library_tokenizer(loaded: Loaded) -> Any:
    tokenizer = load_tokenizer(loaded.checkpoint)
    tokenizer.model_max_length = usable_length(loaded, tokenizer.model_max_length)
    if loaded.task.reads_offsets:  # the pipeline's windows work only from the left end
        tokenizer.truncation_side = tokenizer.padding_side = "right"
    return tokenizer


def usable_length(loaded: Loaded, length: int) -> int:
    """Lower the tokenizer's limit `length` to the most tokens that the model takes, or the library would fail."""
    length = loaded.checkpoint.options.max_length or length
    if (positions := stated_length(getattr(loaded.model.config, "max_position_embeddings", None))) is None:
        return length
    # Some models reserve their first positions. Running the embedding layer shows how many are left.
    lengths = range(min(length, positions), max(positions - _MOST_RESERVED_POSITIONS, 0), -1)
    base = loaded.model.base_model
    layer = getattr(base, "embeddings", None)
    if layer is not None and not _takes(loaded, layer, 1):  # the layer needs inputs that the model makes for it
        layer = base
    return next((count for count in lengths if layer and _takes(loaded, layer, count)), min(length, positions))


def _takes(loaded: Loaded, layer: torch.nn.Module, length: int) -> bool:
    token = int(not getattr(loaded.model.config, "pad_token_id", 0))  # any token but padding, which takes no position
    try:
        with torch.no_grad(), loaded.reading():
            layer(torch.full((1, length), token))
    except Exception:  # the model's own code may raise anything
        return False
    return True
