"""The tokenizer or image preprocessor that goes with a module, if there is one."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import torch

from onnxpress.errors import OnnxpressError
from onnxpress.export.folder import ProcessorFiles
from onnxpress.export.hub import files_of
from onnxpress.export.modules.call import ForwardCall, bind_example
from onnxpress.export.modules.examples import PIXELS, image_example, text_example
from onnxpress.export.modules.request import ModuleOptions
from onnxpress.export.modules.working_copy import transformers_within
from onnxpress.export.preprocessors import (
    image_preprocessor,
    load_tokenizer,
    position_limit,
    refuse_larger_tokenizer,
    tokenizer_preprocessor,
)
from onnxpress.graph.ports import TEXT_INPUTS, InputSpec
from onnxpress.runtime.processors.processor import Task
from onnxpress.runtime.processors.tokenization import USUAL_MAX_LENGTH
from onnxpress.runtime.sample import Kind
from onnxpress.runtime.tensors import Array

_LONGEST_TRIED = 2048


class Encoding:
    def __init__(self, task: Task, options: ModuleOptions, trust_remote_code: bool) -> None:
        self._task, self._options, self._trusted = task, options, trust_remote_code
        needed = {Kind.TEXT: "tokenizer", Kind.PAIR: "tokenizer", Kind.IMAGE: "preprocessor"}.get(task.kind)
        given = [name for name in ("tokenizer", "preprocessor") if name in options.given()]
        if len(given) > 1:
            raise OnnxpressError("Give --tokenizer or --preprocessor, not both. Other inputs go in --example-inputs.")
        if task.kind is not Kind.FEED and not task.takes_any_graph:
            raise OnnxpressError(f"A module cannot be built for {task.name}. Leave out --task.")
        if needed and given != [needed]:
            raise OnnxpressError(f"For {task.name}, a module needs --{needed}: a Hub id, or a folder that holds one.")
        if not given and options.example_inputs is None:
            raise OnnxpressError(
                "A module needs --example-inputs: an array for each parameter of forward. For text or images, "
                "--task with --tokenizer or --preprocessor will do."
            )
        self._first = self._load(None)

    @property
    def longest(self) -> int:
        """The longest sequence length at which to probe the module."""
        text = self._first.text if self._first else None
        return min(text.max_length, _LONGEST_TRIED) if text else USUAL_MAX_LENGTH

    def example(self, module: torch.nn.Module) -> tuple[ForwardCall, dict[str, Array]]:
        if self._options.example_inputs is not None:
            return bind_example(module, self._options.example_inputs)
        assert self._first is not None
        return (
            image_example(module, [int(dim) for dim in self._first.inputs[0].shape[1:]])
            if self._first.inputs
            else text_example(module)
        )

    def fitted(self, module: torch.nn.Module, specs: Sequence[InputSpec], why_fixed: Sequence[str]) -> ProcessorFiles:
        """Check the module's inputs against the task, and return processor files that truncate to its limit."""
        if self._first is None:
            return ProcessorFiles(lambda folder: None)
        if self._task.kind is Kind.FEED:  # the files are saved for the user's sake, and `load` reads none of them
            return dataclasses.replace(self._first, text=None)
        for spec in specs:
            self._check_input(spec, why_fixed)
        if self._first.text is None:
            return self._first
        refuse_larger_tokenizer(self._tokenizer(), specs[0].limit, "module")
        taken = (specs[0].lengths or {})[str(specs[0].shape[1])][-1]
        stated = [position_limit(model) or taken for model in transformers_within(module)[:1]]
        return self._load(taken if taken < self.longest else max([taken, *stated])) or self._first

    def _check_input(self, spec: InputSpec, why_fixed: Sequence[str]) -> None:
        is_image, task = self._task.kind is Kind.IMAGE, self._task.name
        made = (PIXELS,) if is_image else TEXT_INPUTS
        if spec.name not in made:
            raise OnnxpressError(
                f"{task} gives a model {', '.join(made)}, and this one reads {spec.name}. "
                "Leave out --task, or else --example-inputs."
            )
        if not all(isinstance(dim, str) for dim in spec.shape[: 1 if is_image else 2]):
            raise OnnxpressError(
                f"{task} needs a free batch size{'' if is_image else ' and length'}, and {spec.name} has the shape "
                f"{list(spec.shape)}. {' '.join([*why_fixed, 'Free it, or give --example-inputs and no --task.'])}"
            )

    def _load(self, longest: int | None) -> ProcessorFiles | None:
        if self._options.preprocessor is not None:
            return image_preprocessor(files_of(self._options.preprocessor, self._trusted))
        if self._options.tokenizer is not None:
            return tokenizer_preprocessor(self._tokenizer(), self._task, longest, None)
        return None

    def _tokenizer(self) -> Any:
        return load_tokenizer(files_of(self._options.tokenizer, self._trusted))
