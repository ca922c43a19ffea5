"""Find the inputs that mark padding, and leave padded positions out of a comparison."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from onnxpress.runtime.tensors import Array, Tensors

Paddings = Mapping[str, float]  # the inputs that mark padding, and what each holds there
PADDINGS_KEY = "onnxpress_paddings"  # in config.json, and in the metadata of a file whose padding was dropped


def is_mask(name: str) -> bool:
    return "mask" in name.lower()


def usual_padding(name: str, dtype: np.dtype[np.generic]) -> int:
    """Guess a mask's value at padded positions from convention: 0 in Transformers, and True in torch.nn."""
    return int(dtype.kind == "b" and "pad" in name.lower())


def read_paddings(config: Mapping[str, Any]) -> Paddings | None:
    stated = dict(config).get(PADDINGS_KEY)
    return None if stated is None else {name: float(value) for name, value in dict(stated).items()}


def at_real_tokens(output: Array, feed: Tensors, paddings: Paddings | None = None) -> Array:
    """Return `output` without its padded positions. If `paddings` is None, the mask is guessed from the input names."""
    if paddings is None:
        masks = [name for name, array in feed.items() if is_mask(name) and array.ndim == 2]
        paddings = {name: usual_padding(name, feed[name].dtype) for name in masks[:1]}
    for name, padding in paddings.items():
        if name not in feed:
            continue
        # A mask that is added to the scores hides a key with any large negative number.
        real = feed[name] != padding if padding >= 0 else feed[name] == 0
        if padding == 0 and (feed[name] > 0).any():  # some masks pad with -1
            real = feed[name] > 0
        if output.shape[:2] == real.shape:
            return np.asarray(output[real])
        if output.ndim == 4 and output.shape[::2] == real.shape:  # a cache of keys, by head
            return np.asarray(output.swapaxes(1, 2)[real])
    return output
