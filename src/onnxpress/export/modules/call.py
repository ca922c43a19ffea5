"""Call any module in one way: a dict of named tensors in, named tensors out."""

from __future__ import annotations

import dataclasses
import inspect
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch

from onnxpress.data.formats.feeds import given_array
from onnxpress.errors import OnnxpressError, first_line
from onnxpress.export.tracing.user_lines import at_line, failing_line
from onnxpress.runtime.media.arrays import read_arrays
from onnxpress.runtime.tensors import Array

_Parameter = inspect.Parameter


@dataclass(frozen=True)
class ForwardCall:
    parameters: Mapping[str, str]  # for each input of the graph, the parameter of forward that gets it
    constants: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # passed as they are on every call
    negated: frozenset[str] = frozenset()  # masks that forward wants True at padding
    as_one_dict: bool = False  # forward(self, batch)

    def __call__(self, module: torch.nn.Module, inputs: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        given = {self.parameters[name]: item == 0 if name in self.negated else item for name, item in inputs.items()}
        arguments = {**self.constants, **given}
        return dict(_leaves(module(arguments) if self.as_one_dict else module(**arguments), ()))

    def without(self, unread: Mapping[str, Array]) -> ForwardCall:
        """Return a call that passes the `unread` inputs as constants, since forward may still require them."""
        fixed = {self.parameters[name]: torch.from_numpy(array) for name, array in unread.items()}
        return dataclasses.replace(self, constants={**self.constants, **fixed})


class Bound(torch.nn.Module):  # type: ignore[misc]
    """Adapts a user's module to `TorchRunner`: it takes a dict of inputs and returns a tuple."""

    def __init__(self, model: torch.nn.Module, call: ForwardCall, results: Sequence[str]) -> None:
        super().__init__()
        self.model, self.call, self.results = model, call, tuple(results)

    def forward(self, inputs: dict[str, torch.Tensor]) -> tuple[torch.Tensor, ...]:
        found = self.call(self.model, inputs)
        return tuple(found[key].float() if found[key].is_floating_point() else found[key] for key in self.results)


def parameters_of(module: torch.nn.Module) -> tuple[dict[str, bool], bool]:
    """Return whether each named parameter of forward is required, and whether forward takes **kwargs."""
    every = inspect.signature(module.forward).parameters.values()
    named = [item for item in every if item.kind not in (_Parameter.VAR_POSITIONAL, _Parameter.VAR_KEYWORD)]
    takes_others = any(item.kind is _Parameter.VAR_KEYWORD for item in every)
    return {item.name: item.default is _Parameter.empty for item in named}, takes_others


def bind_example(module: torch.nn.Module, example: Any) -> tuple[ForwardCall, dict[str, Array]]:
    """Return how to call `module`, and the example's arrays in the order of forward's parameters."""
    parameters, takes_others = parameters_of(module)
    given, signature = _by_name(example, list(parameters)), f"{type(module).__name__}.forward({', '.join(parameters)})"
    unknown = [name for name in given if name not in parameters and not takes_others]
    missing = [name for name, required in parameters.items() if required and name not in given]
    as_one_dict = len(parameters) == 1 and len(given) > 1 and len(unknown) == len(given)
    if (unknown or missing) and not as_one_dict:
        faults = [f"takes no {name}" for name in unknown] + [f"needs {name}" for name in missing]
        raise OnnxpressError(f"{signature} {' and '.join(faults)}. Name the example inputs after its parameters.")
    order = [name for name in dict.fromkeys([*parameters, *given]) if name in given]
    constants = {name: given[name] for name in order if isinstance(given[name], bool | int | float | str | None)}
    arrays = {name: _array(name, given[name]) for name in order if name not in constants}
    if not arrays:
        raise OnnxpressError(f"The example inputs hold no tensor. Give one for each input of {signature}.")
    return ForwardCall({name: name for name in arrays}, constants, as_one_dict=as_one_dict), arrays


def first_results(module: torch.nn.Module, call: ForwardCall, example: Mapping[str, Array]) -> dict[str, Array]:
    """Run the module on the example and return its outputs. Raise if a second run gives different ones."""

    def results() -> dict[str, Array]:
        found = call(module, {name: torch.tensor(array) for name, array in example.items()})
        return {key: given_array(tensor, f"The output {key}") for key, tensor in found.items()}

    name = type(module).__name__
    try:
        with torch.no_grad():
            first, second = results(), results()
    except Exception as error:  # the model's own code may raise anything
        shapes = ", ".join(f"{key} {array.dtype} {list(array.shape)}" for key, array in example.items())
        raise OnnxpressError(
            f"{name} fails on the example inputs ({shapes}){at_line(failing_line(error), quoted=True)}: "
            f"{first_line(error).rstrip('.')}. Give --example-inputs that it takes on the CPU and in fp32."
        ) from error
    for key, array in first.items():
        if array.shape != second[key].shape or not np.allclose(array, second[key], 1e-4, 1e-6, equal_nan=True):
            raise OnnxpressError(
                f"{name} gives another {key} each time, even in eval mode, so no export of it could be checked. "
                "Look for dropout that is not given training=self.training, and for state kept between calls."
            )
    return first


def _by_name(example: Any, parameters: Sequence[str]) -> Mapping[str, Any]:
    if isinstance(example, str | os.PathLike):
        return read_arrays(Path(example))
    if isinstance(example, Mapping):
        return example
    in_order = example if isinstance(example, tuple | list) else [example]
    if len(in_order) > len(parameters):
        raise OnnxpressError(
            f"There are {len(in_order)} example inputs, and forward names {len(parameters)}. Give them as a dict."
        )
    return dict(zip(parameters, in_order, strict=False))


def _array(name: str, value: Any) -> Array:
    array = given_array(value, f"The example input {name}")
    if array.dtype.kind not in "biuf" or not array.size:
        raise OnnxpressError(f"The example input {name} must be a tensor of numbers that is not empty.")
    return array.astype(np.float32 if array.dtype.kind == "f" else array.dtype.newbyteorder("="), order="C")


def _leaves(result: Any, path: tuple[str | int, ...]) -> Iterator[tuple[str, torch.Tensor]]:
    """Yield each tensor in a nested result, named by the keys that lead to it. Other values are skipped."""
    if isinstance(result, torch.Tensor):
        named = path if path and isinstance(path[0], str) else ("output", *path)
        yield "_".join(map(str, named)), result
        return
    parts: Mapping[Any, Any] = {}
    if isinstance(result, Mapping):
        parts = result
    elif dataclasses.is_dataclass(result):
        parts = {field.name: getattr(result, field.name) for field in dataclasses.fields(result)}
    elif isinstance(result, tuple | list):
        parts = dict(zip(getattr(result, "_fields", range(len(result))), result, strict=True))
    for key, part in parts.items():
        yield from _leaves(part, (*path, key))
