"""A model's width and depth, under the names that other servers read."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

# text-embeddings-inference needs each by one of its two names, and refuses both at once.
_NAMES = {"hidden_size": "n_embd", "num_hidden_layers": "n_layer"}


def with_common_sizes(stored: Mapping[str, Any], loaded: Any) -> dict[str, Any]:
    """config.json, plus what Transformers knows under another name, as `dim` for `hidden_size`."""
    aliased = [name for name, other in _NAMES.items() if name in loaded.attribute_map and other not in stored]
    return {**stored, **{name: getattr(loaded, name) for name in aliased if hasattr(loaded, name)}}
