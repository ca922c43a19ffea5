"""Leave padded positions out of an output: there, a rewritten graph and its original may differ."""

from __future__ import annotations

from onnxpress.graph.tensors import Array
from onnxpress.tasks.task import Tensors


def at_real_tokens(output: Array, feed: Tensors) -> Array:
    mask = next((array for name, array in feed.items() if "mask" in name.lower() and array.ndim == 2), None)
    if mask is not None and output.shape[:2] == mask.shape:
        output = output[mask != 0]
    elif mask is not None and output.ndim == 4 and output.shape[::2] == mask.shape:  # a cache of keys, by head
        output = output.swapaxes(1, 2)[mask != 0]
    return output
