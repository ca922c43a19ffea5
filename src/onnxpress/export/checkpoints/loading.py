"""Load a checkpoint with Transformers: into memory, or with its matrices left in their files if it is too large."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import transformers

from onnxpress.errors import OnnxpressError, first_line, quiet
from onnxpress.export.checkpoints.quirks import modes_of, needing_timm, symbolic_len
from onnxpress.export.checkpoints.safetensors_index import stored_floats
from onnxpress.export.checkpoints.streamed_weights import StreamedWeights, commonest_type
from onnxpress.export.clues import architecture_of
from onnxpress.export.exporters import exporter_of
from onnxpress.export.hub import Checkpoint
from onnxpress.export.preprocessors import has_tokenizer
from onnxpress.export.source import DEFAULT_OPSET, Export
from onnxpress.export.tracing.runner import TorchRunner, check_opset
from onnxpress.graph.ports import BATCH, LENGTH, InputSpec
from onnxpress.runtime.processors.processor import Task
from onnxpress.runtime.tensors import Array, Runner, Tensors

_TRACED_LENGTHS = {BATCH: 3, LENGTH: 7}


@dataclass(frozen=True)
class Network:
    """The part of a loaded model that is exported."""

    inputs: Sequence[InputSpec]
    size: int
    run: Runner
    export: Callable[[], Export]


@dataclass(frozen=True)
class Loaded:
    """A checkpoint's model in fp32. The module or `TorchRunner` that a method takes must wrap this model."""

    checkpoint: Checkpoint
    task: Task
    model: Any
    untrained: set[str]  # parameters that the checkpoint lacks; they hold NaN, so that any use of them shows
    streamed: StreamedWeights | None
    modes: Mapping[tuple[str, str], str]  # the result of `modes_of`, from before the model first ran

    def reading(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext() if self.streamed is None else self.streamed

    def as_saved(self) -> Loaded:
        """Return the model as its library loads it: an adapter stays unmerged, with its own preprocessor."""
        if (adapter := self.checkpoint.adapter) is None:
            return self
        is_whole = has_tokenizer(adapter.own.folder) or adapter.own.has_file("preprocessor_config.json")
        files = dataclasses.replace(adapter.own if is_whole else adapter.base, options=self.checkpoint.options)
        checkpoint = dataclasses.replace(files, tokenizer=self.checkpoint.tokenizer, adapter=adapter)
        return Loaded(checkpoint, self.task, adapter.load_unmerged(), set(), None, {})

    def running(self, runner: TorchRunner) -> Runner:
        def run(feed: Tensors) -> Tensors:
            with self.reading():
                return runner(feed)

        return run

    def is_trained(self, runner: TorchRunner, example: Tensors) -> bool:
        return not any(np.isnan(array).any() for array in self.running(runner)(_first_row(example)).values())

    def refuse_untrained(self, runner: TorchRunner, example: Tensors) -> None:
        if self.untrained and not self.is_trained(runner, example):
            raise OnnxpressError(
                f"{self.checkpoint.options.model} has no weights for {', '.join(sorted(self.untrained)[:6])}, which "
                f"{self.task.name} needs, so they would be random. Use a checkpoint that was trained for this task, "
                "or another --task."
            )

    def size(self, runner: TorchRunner, example: Tensors) -> int:
        """The bytes of the parameters in the modules that run: a text encoder that is never called does not count."""
        if self.streamed is not None:  # finding those would read every weight
            return sum(int(item.nbytes) for item in runner.module.parameters())
        used: dict[int, int] = {}

        def note(module: torch.nn.Module, arguments: object) -> None:
            inner = isinstance(module, torch.nn.MultiheadAttention)  # it reads its child's weights without calling it
            used.update({id(item): item.nbytes for item in module.parameters(recurse=inner)})

        with contextlib.ExitStack() as hooks:
            for module in runner.module.modules():
                hooks.enter_context(module.register_forward_pre_hook(note))
            runner(_first_row(example))
        return sum(used.values())

    def network(self, module: torch.nn.Module, inputs: Sequence[InputSpec], example: Tensors | None = None) -> Network:
        """Check `module` for missing weights, and wrap it for export. It is traced with `example`, or with ones."""
        runner = TorchRunner(module, inputs, self.task.outputs)
        example = example or traced_example(runner)
        self.refuse_untrained(runner, example)
        export = functools.partial(self.export, runner, example)
        return Network(inputs, self.size(runner, example), self.running(runner), export)

    def refuse_switches(self) -> None:
        """Refuse a model that reconfigured itself for a short input, as BigBird does: checks would miss the change."""
        for (path, setting), after in modes_of(self.model).items():
            if (before := self.modes.get((path, setting), after)) != after:
                raise OnnxpressError(
                    f"{self.checkpoint.options.model} switches its {setting} from {before} to {after} on a short "
                    f'input, and one graph cannot do both. If {after} will do at every length, set "{setting}": '
                    f'"{after}" in config.json.'
                )

    def export(self, runner: TorchRunner, example: Tensors) -> Export:
        with quiet(), self._eager_attention(), symbolic_len(self.model):
            export = runner.export(example, self.checkpoint.options.opset or DEFAULT_OPSET)
        if self.streamed is not None:
            self.streamed.bind(export.graph)
        return export

    @contextlib.contextmanager
    def _eager_attention(self) -> Iterator[None]:
        """Use eager attention, which traces as plain matmuls and a softmax. Timing uses the model's default."""
        # Restore each submodel's own setting, since some may not support that of the whole model.
        parts = (part for part in self.model.modules() if isinstance(part, transformers.PreTrainedModel))
        before = [(part.config, part.config._attn_implementation) for part in parts]
        self.model.set_attn_implementation("eager")
        try:
            yield
        finally:
            for config, implementation in before:
                config._attn_implementation = implementation


def load_model(checkpoint: Checkpoint, task: Task, auto_class: str | None = None, **settings: object) -> Loaded:
    options = checkpoint.options
    check_opset(options.opset or DEFAULT_OPSET)
    checkpoint.fetch_weights()
    stored = stored_floats(checkpoint.folder)
    too_large = options.held_bytes is not None and 4 * sum(tensor.size for tensor in stored) > options.held_bytes
    # Given the dtype of the files, Transformers memory-maps a checkpoint and reads none of it.
    dtype = commonest_type(stored) if too_large else torch.float32
    model, missing = from_pretrained(
        checkpoint, task.name, auto_class or f"AutoModel{exporter_of(task).auto_class}", dtype, **settings
    )
    streamed = StreamedWeights(model, stored) if too_large else None
    if getattr(model.config, "use_cache", False):
        model.config.use_cache = False
    parameters = dict(model.named_parameters())
    for name in missing & set(parameters):
        parameters[name].data.fill_(float("nan"))
    return Loaded(checkpoint, task, model, missing & set(parameters), streamed, modes_of(model))


def from_pretrained(
    checkpoint: Checkpoint, use: str, auto_class: str, dtype: torch.dtype, **settings: object
) -> tuple[Any, set[str]]:
    options, config = checkpoint.options, checkpoint.config
    loader = getattr(transformers, auto_class)
    architecture = architecture_of(config)
    if architecture.endswith("VisionModelWithProjection"):  # AutoModel would leave the projection out
        loader = getattr(transformers, architecture, loader)
    is_foreign = "auto_map" in config and config.get("model_type") not in transformers.CONFIG_MAPPING
    if is_foreign and not options.trust_remote_code:
        raise OnnxpressError(f"{options.model} needs code of its own. If you trust it, pass --trust-remote-code.")
    transformers.utils.logging.disable_progress_bar()
    try:
        with quiet(), needing_timm(options.model):
            model, report = loader.from_pretrained(
                checkpoint.folder,
                dtype=dtype,
                trust_remote_code=options.trust_remote_code,
                use_safetensors=None if options.allow_pickle else True,
                output_loading_info=True,
                **settings,
            )
    except OnnxpressError:
        raise
    except Exception as error:  # a damaged checkpoint can fail anywhere
        raise OnnxpressError(
            f"Transformers cannot load {options.model} for {use}: {first_line(error)} "
            "Check that its files are whole and that the --task fits it."
        ) from error
    return model, {*report["missing_keys"], *(name for name, *_ in report["mismatched_keys"])}


def _first_row(example: Tensors) -> Tensors:
    return {name: array[:1] for name, array in example.items()}


def traced_example(runner: TorchRunner) -> Tensors:
    return {spec.name: _ones(spec) for spec in runner.inputs}


def _ones(spec: InputSpec) -> Array:
    ones = np.ones([dim if isinstance(dim, int) else _TRACED_LENGTHS.get(dim, 5) for dim in spec.shape], spec.dtype)
    return ones if spec.last is None else ones * spec.last
