"""A Transformers model as a module with named inputs and exactly the task's outputs."""

from __future__ import annotations

from collections.abc import Sequence

import torch

from onnxpress.errors import OnnxpressError
from onnxpress.sources.pooling import pool


class Named(torch.nn.Module):  # type: ignore[misc]
    """Passes on some of the model's own outputs."""

    def __init__(self, model: torch.nn.Module, outputs: Sequence[str]) -> None:
        super().__init__()
        self.model, self.outputs = model, outputs

    def forward(self, inputs: dict[str, torch.Tensor]) -> tuple[torch.Tensor, ...]:
        results = self.model(**inputs, return_dict=True)
        return tuple(results[name] for name in self.outputs)


class TextEmbedder(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: torch.nn.Module, modes: Sequence[str], after_pooling: torch.nn.Module) -> None:
        super().__init__()
        self.model, self.modes, self.after_pooling = model, modes, after_pooling

    def forward(self, inputs: dict[str, torch.Tensor]) -> tuple[torch.Tensor, ...]:
        results = self.model(**inputs, return_dict=True)
        hidden = results.last_hidden_state
        pooled = _pooler(results) if "pooler" in self.modes else pool(hidden, inputs["attention_mask"], self.modes)
        return hidden, self.after_pooling(pooled)


class ImageEmbedder(torch.nn.Module):  # type: ignore[misc]
    """Of a model with a text tower too, only the vision tower is ever called, so only that is exported."""

    def __init__(self, model: torch.nn.Module, pooling: str) -> None:
        super().__init__()
        self.model, self.pooling = model, pooling

    def forward(self, inputs: dict[str, torch.Tensor]) -> tuple[torch.Tensor, ...]:
        results = getattr(self.model, "get_image_features", self.model)(**inputs, return_dict=True)
        if self.pooling == "pooler":
            return (_pooler(results).flatten(1),)
        hidden = results.last_hidden_state
        if hidden.dim() == 3:
            return (hidden[:, 0] if self.pooling == "cls" else hidden.mean(1),)
        if self.pooling == "cls":
            raise OnnxpressError("This model makes a feature map, with no class token. Use --pooling mean or pooler.")
        return (hidden.flatten(2).mean(2),)


class NoPoolerError(OnnxpressError):
    pass


def _pooler(results: dict[str, torch.Tensor]) -> torch.Tensor:
    for name in ("image_embeds", "text_embeds", "pooler_output"):
        if results.get(name) is not None:
            return results[name]
    raise NoPoolerError("This model has no pooler. Use --pooling cls or mean.")
