"""Wrap a generative Transformers model: as modules to trace without a KV cache, and as a `Generator` with one."""

from __future__ import annotations

import inspect
from typing import Any

import numpy as np
import torch
from transformers.modeling_outputs import BaseModelOutput

from onnxpress.errors import OnnxpressError, first_line, quiet
from onnxpress.export.checkpoints.heads import with_positions
from onnxpress.export.checkpoints.loading import Loaded
from onnxpress.runtime.generation.decoder import COMPARED_POSITIONS, Steps, compared_logits
from onnxpress.runtime.generation.ports import DECODER_IDS, ENCODER_MASK, ENCODER_STATES
from onnxpress.runtime.tensors import Tensors

Inputs = dict[str, torch.Tensor]


class TracedEncoder(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Inputs) -> tuple[torch.Tensor, ...]:
        return (self.model.get_encoder()(**inputs, return_dict=True).last_hidden_state,)


class TracedDecoder(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, inputs: Inputs) -> tuple[torch.Tensor, ...]:
        return (self.model(**_arguments(self.model, inputs), use_cache=False, return_dict=True).logits,)


class TorchGenerator:
    def __init__(self, loaded: Loaded) -> None:
        self._loaded, self._model = loaded, loaded.model
        self._ids = DECODER_IDS if loaded.model.config.is_encoder_decoder else "input_ids"

    def __call__(self, feed: Tensors) -> Tensors:
        arguments = _arguments(self._model, self._inputs(feed))
        logits = self._call(self._model, **arguments, **self._last(COMPARED_POSITIONS), use_cache=False).logits
        return compared_logits(logits.numpy(), feed)

    def steps(self, feed: Tensors) -> Steps:
        inputs, cache = self._inputs(feed), None
        while True:
            arguments = _arguments(self._model, inputs)
            if cache is not None and "position_ids" in arguments:
                arguments["position_ids"] = arguments["position_ids"][:, -1:]
            results = self._call(self._model, **arguments, **self._last(1), cache=cache, use_cache=True)
            if (cache := results.get("cache")) is None:
                raise OnnxpressError("This model keeps no keys and values, and only those can be cached.")
            tokens, rows = yield results.logits[:, -1].numpy()
            if rows is not None:
                inputs = {name: tensor[rows] for name, tensor in inputs.items()}
                cache.reorder_cache(torch.from_numpy(rows))
            inputs[self._ids] = torch.from_numpy(tokens[:, None])
            if self._ids == "input_ids":
                inputs["attention_mask"] = torch.nn.functional.pad(inputs["attention_mask"], (0, 1), value=1)

    def _inputs(self, feed: Tensors) -> Inputs:
        """Return the decoder's inputs for `feed`, running the encoder first if the model has one."""
        names = (self._model.main_input_name, "attention_mask")
        inputs = {name: torch.from_numpy(np.array(feed[name], order="C")) for name in names if name in feed}
        if self._ids == "input_ids":
            return inputs
        states = self._call(self._model.get_encoder(), **inputs).last_hidden_state
        mask = {ENCODER_MASK: inputs["attention_mask"]} if "attention_mask" in inputs else {}
        return {DECODER_IDS: torch.from_numpy(np.array(feed[DECODER_IDS])), ENCODER_STATES: states, **mask}

    def _last(self, count: int) -> dict[str, int]:
        can_skip = "logits_to_keep" in inspect.signature(self._model.forward).parameters
        return {"logits_to_keep": count} if can_skip else {}

    def _call(self, module: torch.nn.Module, **arguments: object) -> Any:
        try:
            with torch.no_grad(), quiet(), self._loaded.reading():
                return module(**arguments, return_dict=True)
        except (RuntimeError, IndexError, ValueError, TypeError, KeyError) as error:
            raise OnnxpressError(f"PyTorch fails on this input: {first_line(error)}") from error


def _arguments(model: torch.nn.Module, inputs: Inputs) -> dict[str, Any]:
    if DECODER_IDS not in inputs:
        return dict(with_positions(model, inputs))
    encoded = BaseModelOutput(last_hidden_state=inputs[ENCODER_STATES])
    return {DECODER_IDS: inputs[DECODER_IDS], "encoder_outputs": encoded, "attention_mask": inputs.get(ENCODER_MASK)}
