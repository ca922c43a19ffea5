"""What Transformers' models do that a trace cannot follow, or that their usual accessors do not tell."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from onnxpress.errors import OnnxpressError

_CODE_POINTS = 0x110000


@contextlib.contextmanager
def refusing_switches(model: torch.nn.Module, name: str) -> Iterator[None]:
    """A model that reconfigures itself for a short input stays so, and then agrees with a graph that is wrong."""
    before = _modes(model)
    yield
    for (path, setting), after in _modes(model).items():
        if before.get((path, setting), after) != after:
            raise OnnxpressError(
                f"{name} switches its {setting} from {before[path, setting]} to {after} on a short input, and one "
                f'graph cannot do both. If {after} will do at every length, set "{setting}": "{after}" in config.json.'
            )


def _modes(model: torch.nn.Module) -> dict[tuple[str, str], str]:
    return {
        (path, setting): value
        for path, module in model.named_modules()
        for setting, value in vars(module).items()
        if isinstance(value, str) and hasattr(getattr(module, "config", None), setting)
    }


def token_table(model: Any) -> Any:
    """The module that looks up token ids, or None if the model has none, as one that hashes characters has not."""
    try:
        return model.get_input_embeddings()
    except NotImplementedError:
        return None


def id_limit(model: Any) -> int:
    """One more than the highest token id that the model takes."""
    rows = getattr(token_table(model), "num_embeddings", None)
    return int(rows or getattr(model.config, "vocab_size", _CODE_POINTS))
