"""A convolution as a product: some of the patches that its kernel multiplies."""

from __future__ import annotations

import math

import numpy as np

from onnxpress.graph.convolutions import Convolution
from onnxpress.graph.edit import attribute
from onnxpress.runtime.tensors import Array

_PATCHES = 256  # of each sample; neighbours say much the same


def sample_patches(convolution: Convolution, x: Array, lengths: tuple[int, ...], random: np.random.Generator) -> Array:
    """[patches, taps * channels]. `lengths` are those of the output, after its batch and channel axes."""
    node, taps, ones = convolution.node, np.array(convolution.kernel.dims[2:]), [1] * len(lengths)
    strides, dilations = (np.array(attribute(node, name, ones)) for name in ("strides", "dilations"))
    sizes, mode = np.array(x.shape[2:]), attribute(node, "auto_pad", "")
    before = np.array(attribute(node, "pads", [0] * len(taps))[: len(taps)])
    if mode.startswith("SAME"):
        lacking = np.maximum((np.array(lengths) - 1) * strides + (taps - 1) * dilations + 1 - sizes, 0)
        before = (lacking + (mode == "SAME_LOWER")) // 2

    count = len(x) * math.prod(lengths)
    rows, *places = np.unravel_index(random.choice(count, min(count, _PATCHES), replace=False), (len(x), *lengths))
    offsets = np.indices(tuple(taps)).reshape(len(taps), -1).T * dilations
    where = (np.stack(places, axis=1) * strides - before)[:, None] + offsets  # [patches, taps, axes]
    inside = ((where >= 0) & (where < sizes)).all(2)
    patches: Array = np.moveaxis(x, 1, -1)[(rows[:, None], *np.moveaxis(np.clip(where, 0, sizes - 1), 2, 0))]
    patches[~inside] = 0
    return patches.reshape(len(rows), -1)
