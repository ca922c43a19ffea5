"""Workarounds for Transformers models that tracing cannot follow, or whose usual accessors fail."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from typing import Any

import torch

from onnxpress.errors import OnnxpressError

_CODE_POINTS = 0x110000


def modes_of(model: torch.nn.Module) -> dict[tuple[str, str], str]:
    """Return the config's strings that modules keep a copy of, such as BigBird's attention_type, by module and name."""
    return {
        (path, setting): value
        for path, module in model.named_modules()
        for setting, value in vars(module).items()
        if isinstance(value, str) and hasattr(getattr(module, "config", None), setting)
    }


@contextlib.contextmanager
def symbolic_len(model: torch.nn.Module) -> Iterator[None]:
    """Patch len() in the model's Transformers modules to return a symbolic size, since an int freezes the axis."""
    names = {type(module).__module__ for module in model.modules()}
    scopes = [vars(sys.modules[name]) for name in names if name.startswith("transformers.models.")]
    scopes = [scope for scope in scopes if "len" not in scope]
    for scope in scopes:
        scope["len"] = lambda sized: sized.shape[0] if isinstance(sized, torch.Tensor) else len(sized)
    try:
        yield
    finally:
        for scope in scopes:
            del scope["len"]


def token_table(model: Any) -> Any:
    """Return the input embedding module, or None for a model without one, such as one that hashes characters."""
    try:
        return model.get_input_embeddings()
    except NotImplementedError:
        return None


def id_limit(model: Any) -> int:
    """One more than the highest token id that the model takes."""
    rows = getattr(token_table(model), "num_embeddings", None)
    return int(rows or getattr(model.config, "vocab_size", _CODE_POINTS))


def reads_end_token(model: Any) -> bool:
    """Whether the model classifies a text from its end token, as BART does, and so fails on a text without one."""
    return bool(model.config.is_encoder_decoder) and hasattr(model, "classification_head")


@contextlib.contextmanager
def needing_timm(name: str) -> Iterator[None]:
    """Turn a failure to import timm or torchvision into an error that says how to install them."""
    try:
        yield
    except (ImportError, RuntimeError) as error:
        if not any(library in str(error) for library in ("timm", "torchvision")):
            raise
        raise OnnxpressError(
            f'{name} needs timm, and a torchvision that suits your build of torch. Run `pip install ".[timm]"` in a '
            "clone of onnxpress. The bundle will need neither."
        ) from error
