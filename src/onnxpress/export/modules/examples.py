"""Example inputs for a module that takes what a tokenizer or an image preprocessor gives."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

import numpy as np
import torch

from onnxpress.errors import OnnxpressError
from onnxpress.export.modules.call import ForwardCall, parameters_of
from onnxpress.graph.ports import TEXT_INPUTS
from onnxpress.runtime.padding import is_mask
from onnxpress.runtime.tensors import Array

PIXELS = "pixel_values"
_IDS, _MASK, _TYPES, _POSITIONS = TEXT_INPUTS
_EXAMPLE_SHAPE = (2, 9)


def text_example(module: torch.nn.Module) -> tuple[ForwardCall, dict[str, Array]]:
    """Match forward's parameters to a tokenizer's outputs, and return the call and an example with standard names."""
    parameters, takes_others = parameters_of(module)
    roles = {name: name for name in TEXT_INPUTS[:3] if name in parameters}
    if takes_others and _IDS not in roles and not any(parameters.values()):
        roles |= {_IDS: _IDS, _MASK: _MASK}
    for name in (name for name in parameters if name not in roles):
        if _IDS not in roles and not is_mask(name):
            roles[_IDS] = name
        elif is_mask(name) and (_MASK not in roles or ("pad" in name and roles[_MASK] != _MASK)):
            roles[_MASK] = name
        elif parameters[name] and ("type" in name or "segment" in name):
            roles.setdefault(_TYPES, name)
    roles |= {_MASK: _MASK} if takes_others and _MASK not in roles else {}
    roles |= {_POSITIONS: _POSITIONS} if parameters.get(_POSITIONS) else {}
    _refuse_unfilled(module, roles, "a tokenizer")
    places = np.broadcast_to(np.arange(_EXAMPLE_SHAPE[1]), _EXAMPLE_SHAPE)
    arrays = {_IDS: places + 5, _MASK: np.ones_like(places), _TYPES: np.zeros_like(places), _POSITIONS: places}
    negated = frozenset([_MASK] if "pad" in roles.get(_MASK, "") else [])  # as in torch.nn
    return ForwardCall(roles, negated=negated), {
        name: arrays[name].astype(np.int64) for name in TEXT_INPUTS if name in roles
    }


def image_example(module: torch.nn.Module, shape: Sequence[int]) -> tuple[ForwardCall, dict[str, Array]]:
    parameters, _ = parameters_of(module)
    roles = {PIXELS: PIXELS if PIXELS in parameters else next(iter(parameters), PIXELS)}
    _refuse_unfilled(module, roles, "a preprocessor")
    return ForwardCall(roles), {PIXELS: np.random.default_rng(0).standard_normal((2, *shape), np.float32)}


def _refuse_unfilled(module: torch.nn.Module, roles: Mapping[str, str], maker: str) -> None:
    unfilled = [name for name, needed in parameters_of(module)[0].items() if needed and name not in roles.values()]
    if unfilled:
        raise OnnxpressError(
            f"{type(module).__name__}.forward needs {', '.join(unfilled)}, which {maker} does not make. "
            "Give --example-inputs."
        )
