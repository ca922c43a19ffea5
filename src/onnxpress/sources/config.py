"""A model's config.json as its bundle gets it, with the user's labels."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onnxpress.errors import OnnxpressError
from onnxpress.json_files import write_json
from onnxpress.sources.source import SourceRequest
from onnxpress.tasks.task import Task

# text-embeddings-inference needs each by one of its two names, and refuses both at once.
_SIZE_NAMES = {"hidden_size": "n_embd", "num_hidden_layers": "n_layer"}


def with_common_sizes(stored: Mapping[str, Any], loaded: Any) -> dict[str, Any]:
    """config.json, plus what Transformers knows under another name, as `dim` for `hidden_size`."""
    aliased = [name for name, other in _SIZE_NAMES.items() if name in loaded.attribute_map and other not in stored]
    return {**stored, **{name: getattr(loaded, name) for name in aliased if hasattr(loaded, name)}}


def class_names(request: SourceRequest, task: Task, config: Mapping[str, Any]) -> tuple[str, ...]:
    """The user's names for the classes if there are any, else the model's."""
    if not task.has_labels:
        if request.labels is not None:
            raise OnnxpressError(f"{task.name} has no classes to name. Leave out --labels.")
        return ()
    named = {int(index): str(name) for index, name in (config.get("id2label") or {}).items()}
    own = tuple(named.get(index, f"LABEL_{index}") for index in range(len(named) or config.get("num_labels", 2)))
    if request.labels is None:
        return own
    if len(request.labels) != len(own):
        shown = ", ".join(own[:12]) + (", ..." if len(own) > 12 else "")
        raise OnnxpressError(
            f"--labels gives {len(request.labels)} names, but the model has {len(own)} classes ({shown}). "
            "Give one name for each, in that order."
        )
    if "" in request.labels or len(set(request.labels)) < len(own):
        raise OnnxpressError("--labels has a name that is empty or given twice. Give each class a name of its own.")
    return request.labels


def write_config(bundle: Path, config: Mapping[str, Any], labels: tuple[str, ...]) -> None:
    public = dict(config)
    if labels:
        public |= {"id2label": dict(enumerate(labels)), "label2id": {name: index for index, name in enumerate(labels)}}
    write_json(bundle / "config.json", public)
