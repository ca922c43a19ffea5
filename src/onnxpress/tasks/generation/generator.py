"""What a model that generates provides, in PyTorch or in ONNX."""

from __future__ import annotations

from collections import abc
from typing import Protocol, runtime_checkable

from onnxpress.graph.decoder_ports import DECODER_IDS
from onnxpress.graph.tensors import Array
from onnxpress.tasks.task import Tensors

# A position's logits are as long as the vocabulary, so only a text's last few are compared.
COMPARED_POSITIONS = 6

# Yields the next token's logits as [batch, vocabulary], and is sent the tokens that were chosen, as [batch].
Steps = abc.Generator[Array, Array, None]


@runtime_checkable
class Generator(Protocol):
    def __call__(self, feed: Tensors) -> Tensors:
        """The `compared_logits` of tokens that are all given."""
        ...

    def steps(self, feed: Tensors) -> Steps:
        """Go on from the tokens in `feed`, which are padded on the left."""
        ...


def compared_logits(logits: Array, feed: Tensors) -> Tensors:
    """Those of the last positions, less their mean, which makes no odds to a softmax. Zero at padded positions."""
    last = logits[:, -COMPARED_POSITIONS:]
    centred = last - last.mean(-1, keepdims=True)
    if DECODER_IDS not in feed:
        centred[feed["attention_mask"][:, -last.shape[1] :] == 0] = 0
    return {"last_logits": centred}
