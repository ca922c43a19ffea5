"""Copy and prepare a module for export, so that the caller's own is never changed."""

from __future__ import annotations

import contextlib
import copy
import sys
from collections.abc import Iterator
from typing import Any

import torch

from onnxpress.errors import OnnxpressError, first_line


def working_copy(module: torch.nn.Module, own_weights: bool = False) -> torch.nn.Module:
    """Copy `module` in eval mode, on the CPU and in fp32. It shares weights where it can, unless `own_weights`."""
    module = unwrapped(module)
    copies: dict[int, Any] = {}
    for part in module.modules():
        # An embedding with max_norm rewrites its table as it runs.
        shares = not own_weights and getattr(part, "max_norm", None) is None
        for item in (*part.parameters(recurse=False), *part.buffers(recurse=False), *vars(part).values()):
            if isinstance(item, torch.nn.Parameter):
                copies.setdefault(id(item), torch.nn.Parameter(_plain(item, shares), requires_grad=False))
            elif isinstance(item, torch.Tensor):
                copies.setdefault(id(item), _plain(item, shares=False))
            elif not isinstance(item, torch.nn.Module | dict | list | tuple | set) and not _can_copy(item):
                copies[id(item)] = item  # a lock, or an open file
    try:
        own = copy.deepcopy(module, copies)
    except Exception as error:  # an attribute's own __deepcopy__ or __reduce__ may raise anything
        raise OnnxpressError(
            f"{type(module).__name__} cannot be copied ({first_line(error)}), and onnxpress works on a copy so that "
            "yours stays as it is. Remove that attribute, or name the model as file.py:Class."
        ) from error
    own.eval()
    return own


def made_ready(module: torch.nn.Module) -> torch.nn.Module:
    """Put `module` in eval mode, on the CPU and in fp32, in place."""
    module = unwrapped(module)
    for tensor in (*module.parameters(), *module.buffers()):
        tensor.requires_grad_(False).data = _plain(tensor, shares=True)
    module.eval()
    return module


def unwrapped(module: torch.nn.Module) -> torch.nn.Module:
    """Return the module inside any wrappers of torch.compile, DataParallel or DistributedDataParallel."""
    if isinstance(module, torch.nn.DataParallel | torch.nn.parallel.DistributedDataParallel):
        return unwrapped(module.module)
    return unwrapped(module._orig_mod) if hasattr(module, "_orig_mod") else module


def transformers_within(module: torch.nn.Module) -> list[Any]:
    """Return the Transformers models inside `module`, outermost first."""
    if "transformers.modeling_utils" not in sys.modules:  # then there are none, and importing it takes seconds
        return []
    base = sys.modules["transformers.modeling_utils"].PreTrainedModel
    return [part for part in module.modules() if isinstance(part, base)]


@contextlib.contextmanager
def eager_attention(module: torch.nn.Module) -> Iterator[None]:
    """Use eager attention, which traces as plain matmuls and a softmax. Timing uses the model's default."""
    before = [(model.config, model.config._attn_implementation) for model in transformers_within(module)]
    for config, _ in before:
        config._attn_implementation = "eager"
    try:
        yield
    finally:
        for config, implementation in before:
            config._attn_implementation = implementation


def _plain(tensor: torch.Tensor, shares: bool) -> torch.Tensor:
    if tensor.is_meta or torch.nn.parameter.is_lazy(tensor):
        raise OnnxpressError(
            "The module has parameters without values (lazy ones, or on the meta device). Make it on the CPU, and "
            "call it once if it has lazy layers."
        )
    return tensor.detach().to("cpu", torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=not shares)


def _can_copy(item: object) -> bool:
    try:
        item.__reduce_ex__(4)
    except TypeError:
        return False
    return True
