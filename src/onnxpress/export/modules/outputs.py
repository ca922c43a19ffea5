"""Name a module's outputs, pick those that a task reads, and make the config that names their classes."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import Any

import torch

from onnxpress.errors import OnnxpressError
from onnxpress.export.modules.working_copy import transformers_within
from onnxpress.runtime.processors.processor import Task
from onnxpress.runtime.tensors import Array


def name_outputs(results: Mapping[str, Array], names: Sequence[str] | None, inputs: Collection[str]) -> dict[str, str]:
    """Map each output name of the graph to its key in forward's results."""
    if not results:
        raise OnnxpressError("forward returns no tensor. Return one, or a tuple, dict or dataclass of them.")
    if names is not None and (len(set(names)) != len(names) or len(names) != len(results) or "" in names):
        raise OnnxpressError(
            f"--output-names gives {len(names)}, and forward returns {len(results)} ({', '.join(results)}). Give each "
            "a name of its own, in that order; --outputs then keeps some of them."
        )
    if clashes := [name for name in names or results if name in inputs]:
        raise OnnxpressError(f"{clashes[0]} is the name of an input and of an output. Rename it with --output-names.")
    return dict(zip(names or results, results, strict=True))


def task_outputs(task: Task, outputs: Mapping[str, str], results: Mapping[str, Array]) -> dict[str, str]:
    """Pick the `outputs` that `task` reads, under the task's names."""
    chosen = {name: outputs[name] for name in task.outputs if name in outputs}
    if not chosen and len(outputs) == 1 and (task.pools or len(task.outputs) == 1):
        (key,) = outputs.values()
        chosen = {task.outputs[0 if results[key].ndim == 3 else -1]: key}
    elif not chosen and list(outputs) == [f"output_{place}" for place in range(len(task.outputs))]:
        chosen = dict(zip(task.outputs, outputs.values(), strict=True))
    elif not chosen and task.pools and "pooler_output" in outputs:
        chosen = {task.outputs[-1]: outputs["pooler_output"]}
    if len(chosen) < (1 if task.pools else len(task.outputs)):
        raise OnnxpressError(
            f"{task.name} reads {' and '.join(task.outputs)}, and forward returns {', '.join(outputs)}. "
            "Say which is which with --output-names."
        )
    for name, key in chosen.items():
        by_token = name in task.token_outputs and task.name != "question-answering"
        ranks = (3,) if by_token else (1, 2) if task.name == "text-ranking" else (2,)
        if results[key].ndim not in ranks:
            raise OnnxpressError(
                f"{task.name} needs {name} with {ranks[-1]} axes, and forward returns the shape "
                f"{list(results[key].shape)}. Check the --task."
            )
    return chosen


def module_config(module: torch.nn.Module, classes: int | None) -> dict[str, Any]:
    """Derive config.json from the Transformers model inside `module`, without the keys that are untrue of the whole."""
    within = transformers_within(module)
    config: dict[str, Any] = within[0].config.to_diff_dict() if within else {}
    is_whole = bool(within) and within[0] is module
    for key in ("auto_map", "dtype", *(() if is_whole else ("architectures",))):
        config.pop(key, None)
    has_head = is_whole or (bool(within) and "Classification" in type(within[0]).__name__)
    if not has_head or len(config.get("id2label") or ()) != classes:
        config = {key: value for key, value in config.items() if key not in ("id2label", "label2id")}
        config |= {"id2label": {index: f"LABEL_{index}" for index in range(classes)}} if classes else {}
    return config
