"""The arguments that describe a PyTorch module, as Python callers and the command line give them."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from onnxpress.arguments import Names, PathLike, as_json_object, as_model_name, as_names, as_path
from onnxpress.errors import OnnxpressError
from onnxpress.export.modules.request import ModuleOptions, names_module, split_code

Init = str | Mapping[str, Any]  # a string is parsed as JSON
DynamicAxes = str | Mapping[str, Mapping[int, str] | Sequence[int]]


class Module(Protocol):
    """A torch.nn.Module, without importing torch."""

    def state_dict(self) -> Any: ...


def as_module(
    model: PathLike | Module,
    init: Init | None,
    weights: PathLike | None,
    tokenizer: object,
    preprocessor: object,
    example_inputs: object,
    dynamic_axes: DynamicAxes | None,
    output_names: Names | None,
) -> tuple[str, ModuleOptions | None]:
    """Return the model's name, and its PyTorch module options, or None if it is a name without such options."""
    is_named = isinstance(model, str | os.PathLike)
    request = ModuleOptions(
        None if is_named else model,
        None if init is None else as_json_object(init, "--init", '{"num_labels": 4}'),
        None if weights is None else str(as_path(weights)),
        _text_if_path(tokenizer),
        _text_if_path(preprocessor),
        _text_if_path(example_inputs),
        None if dynamic_axes is None else _axes(dynamic_axes),
        None if output_names is None else as_names(output_names),
    )
    if model is None:
        raise OnnxpressError("The model is None. Give a Hub id, a path or a torch.nn.Module.")
    if isinstance(model, str | os.PathLike):
        return as_model_name(model), request if request.given() else None
    return type(model).__name__, request


def as_prompts(prompts: str | Mapping[str, str]) -> dict[str, str]:
    example = '{"query": "query: ", "document": "passage: "}'
    found = as_json_object(prompts, "--prompts", example)
    if not all(isinstance(text, str) for text in found.values()):
        raise OnnxpressError(f"--prompts takes a text for each name, as in --prompts '{example}'.")
    return found


def as_named(models: PathLike | Iterable[PathLike]) -> list[str]:
    """Return the models' names. Module objects are refused, since each model is opened in another process."""
    named = list(models) if isinstance(models, Iterable) and not isinstance(models, str) else [models]
    if not all(isinstance(model, str | os.PathLike) for model in named):
        raise OnnxpressError("Each model is timed in a process of its own, so name a module as file.py:Class.")
    return [as_model_name(model) for model in named]


def files(model: str, request: ModuleOptions | None) -> list[Path]:
    """Return every path that the model may be read from."""
    given = request or ModuleOptions()
    named = [given.weights, given.tokenizer, given.preprocessor, given.example_inputs]
    own = [] if given.instance is not None else [as_path(model), split_code(model)[0]]
    return own + [as_path(name) for name in named if isinstance(name, str)]


def refuse_idle_options(request: ModuleOptions | None, names: Iterable[str]) -> None:
    """Raise if module options such as --init were given, but none of the models is a PyTorch module."""
    if request is not None and request.instance is None and not any(map(names_module, names)):
        raise request.misplaced()


def _text_if_path(value: object) -> object:
    return os.fspath(value) if isinstance(value, os.PathLike) else value


def _axes(value: DynamicAxes) -> dict[str, dict[int, str | None]]:
    example = '{"input_ids": [0, 1], "mention_idx": {"0": "batch_size"}}'
    found = {}
    for name, axes in as_json_object(value, "--dynamic-axes", example).items():
        try:
            labelled = axes if isinstance(axes, Mapping) else dict.fromkeys(axes)
            found[name] = {int(axis): None if label is None else str(label) for axis, label in labelled.items()}
        except (TypeError, ValueError):
            raise OnnxpressError(f"--dynamic-axes takes numbers of axes for {name}, as in '{example}'.") from None
    return found
