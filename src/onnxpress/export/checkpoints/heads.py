"""Wrap Transformers models as modules that take a dict of inputs and return exactly the task's outputs."""

from __future__ import annotations

import inspect
from collections.abc import Sequence
from typing import Any

import torch

from onnxpress.errors import OnnxpressError
from onnxpress.export.checkpoints.pooling import SENTENCE, TOKENS, last_real
from onnxpress.export.checkpoints.quirks import reads_end_token
from onnxpress.export.sentence_folder import SentenceFolder
from onnxpress.runtime.processors.tokenization import POOLING_MASK


class Named(torch.nn.Module):  # type: ignore[misc]
    """Returns the model's outputs that `outputs` names, as a tuple."""

    def __init__(self, model: torch.nn.Module, outputs: Sequence[str]) -> None:
        super().__init__()
        self.model, self.outputs = model, outputs

    def forward(self, inputs: dict[str, torch.Tensor]) -> tuple[torch.Tensor, ...]:
        results = self.model(**inputs, return_dict=True)
        return tuple(results[name] for name in self.outputs)


class EndTokenClassifier(torch.nn.Module):  # type: ignore[misc]
    """Classifies from the last end token, as BART does. BART's own forward needs equally many of those in each row."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: dict[str, torch.Tensor]) -> tuple[torch.Tensor, ...]:
        model, ids = self.model, inputs["input_ids"]
        shifted = {"decoder_input_ids": model._shift_right(ids)} if hasattr(model, "_shift_right") else {}  # T5's way
        hidden = model.base_model(**inputs, **shifted, return_dict=True).last_hidden_state
        is_end = (ids == model.config.eos_token_id) * inputs["attention_mask"]
        return (model.classification_head(last_real(hidden, is_end)),)


def task_head(model: torch.nn.Module, outputs: Sequence[str]) -> torch.nn.Module:
    return EndTokenClassifier(model) if reads_end_token(model) else Named(model, outputs)


class SentenceModel(torch.nn.Module):  # type: ignore[misc]
    """A Transformer followed by its sentence-transformers modules, as an embedder or a cross-encoder."""

    def __init__(self, model: torch.nn.Module, head: torch.nn.Sequential, sentence: SentenceFolder | None) -> None:
        super().__init__()
        self.model, self.head, self.is_causal = model, head, is_causal(model)
        self.output, self.feature = (sentence.output, sentence.feature) if sentence else ("last_hidden_state", TOKENS)
        self.scores = sentence is not None and sentence.is_cross_encoder
        self.needs_pooler = any("pooler" in getattr(module, "modes", ()) for module in head)

    def forward(self, inputs: dict[str, torch.Tensor]) -> tuple[torch.Tensor, ...]:
        own = {name: tensor for name, tensor in inputs.items() if name != POOLING_MASK}
        results = self.model(**(with_positions(self.model, own) if self.is_causal else own), return_dict=True)
        pooler = {"pooler_output": _pooler(results)} if self.needs_pooler else {}
        features = self.head({**inputs, **pooler, self.feature: results[self.output]})
        return (features["scores"],) if self.scores else (results.last_hidden_state, features[SENTENCE])


class TokenScorer(torch.nn.Module):  # type: ignore[misc]
    """A language model's logit for one token, or the difference of two, after the last real token."""

    def __init__(self, model: torch.nn.Module, rows: torch.Tensor, biases: torch.Tensor | None) -> None:
        """Replace the vocabulary projection by `rows` and `biases`, its entries for the scored tokens."""
        super().__init__()
        projection = torch.nn.Linear(rows.shape[1], len(rows), bias=biases is not None)
        projection.load_state_dict({"weight": rows} | ({} if biases is None else {"bias": biases}))
        model.set_output_embeddings(projection)  # whatever the model does to its logits afterwards still happens
        self.model = model

    def forward(self, inputs: dict[str, torch.Tensor]) -> tuple[torch.Tensor, ...]:
        logits = self.model(**with_positions(self.model, inputs), return_dict=True).logits
        last = last_real(logits, inputs["attention_mask"])
        return (last if last.shape[1] == 1 else last[:, :1] - last[:, 1:],)


def is_causal(model: torch.nn.Module) -> bool:
    return any(getattr(module, "is_causal", False) is True for module in model.modules())


def with_positions(model: Any, inputs: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Add position_ids that count from the first real token, whichever side is padded, if the model takes them."""
    if "position_ids" not in inspect.signature(model.forward).parameters:
        return inputs
    return {**inputs, "position_ids": (inputs["attention_mask"].cumsum(1) - 1).clamp(min=0)}


class ImageEmbedder(torch.nn.Module):  # type: ignore[misc]
    """Pools an image encoder's output into one vector. A model's text encoder is never called, so is not exported."""

    def __init__(self, model: torch.nn.Module, pooling: str) -> None:
        super().__init__()
        self.model, self.pooling = model, pooling

    def forward(self, inputs: dict[str, torch.Tensor]) -> tuple[torch.Tensor, ...]:
        results = getattr(self.model, "get_image_features", self.model)(**inputs, return_dict=True)
        if self.pooling == "pooler":
            return (_pooler(results).flatten(1),)
        hidden = results.last_hidden_state
        if hidden.dim() == 3:
            return (hidden.mean(1) if self.pooling == "mean" else hidden[:, 0],)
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
