"""Load any model that `verify` or `bench` takes: a bundle, an ONNX file, a checkpoint or a PyTorch module."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import tempfile
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxpress.errors import OnnxpressError
from onnxpress.evaluation.model_settings import ModelSettings
from onnxpress.export.modules.request import names_module
from onnxpress.export.opening import open_source
from onnxpress.export.source import SourceOptions
from onnxpress.graph.ports import BATCH, LENGTH, InputSpec, input_specs, output_names
from onnxpress.graph.reading import read_model
from onnxpress.runtime.bundle import Bundle, open_bundle
from onnxpress.runtime.engines import FUSED, ONNX_RUNTIME, choose_engine
from onnxpress.runtime.fused.program import SUFFIX
from onnxpress.runtime.generation.ports import encoder_beside
from onnxpress.runtime.manifest import MANIFEST
from onnxpress.runtime.opening import open_file
from onnxpress.runtime.processors.processor import Processor
from onnxpress.runtime.publishing import is_publishing
from onnxpress.runtime.tensors import Engine, Runner

_PROMPT_INPUTS = ("input_ids", "input_features", "attention_mask")
EACH_ENGINE = (ONNX_RUNTIME, None)  # None stands for the engine that `load` would choose


@dataclass(frozen=True)
class LoadedModel:
    name: str
    processor: Processor
    inputs: list[InputSpec]
    outputs: tuple[str, ...]
    size: int
    model: Runner | Path
    settings: ModelSettings
    bundle: Bundle | None = None  # the bundle that the file belongs to
    completed: Callable[[Runner], Runner] = lambda run: run
    is_fused: bool = False

    def open(
        self, providers: tuple[str, ...], threads: int | None, engine: Callable[..., Engine] = open_file
    ) -> Runner:
        if isinstance(self.model, Path):
            open_one = functools.partial(engine, providers=providers, threads=threads, is_fused=self.is_fused)
            return self.completed(self.processor.open(self.model, open_one))
        from onnxpress.export.tracing.runner import use_threads  # torch is loaded already

        use_threads(threads)
        return self.model


def _is_bundle(path: Path) -> bool:
    return (path / MANIFEST).is_file() or is_publishing(path)


def _is_checkpoint(name: str) -> bool:
    return not (name.lower().endswith((".onnx", SUFFIX)) or names_module(name) or _is_bundle(Path(name)))


def files_as_loaded(name: str, providers: tuple[str, ...], engines: Iterable[str | None]) -> list[str]:
    """Return a path for each precision of the bundle `name` in each of `engines`, or `[name]` if it is not a bundle.

    The path is the ONNX file's, or that of its program file if the fused engine is to run it.
    """
    if not _is_bundle(Path(name)):
        return [name]
    bundle, names = open_bundle(Path(name)), []
    for engine, precision in itertools.product(engines, bundle.manifest.models):
        path, is_fused = bundle.model_path(precision), choose_engine(bundle, precision, providers, engine).name == FUSED
        bundle.refuse_damaged(bundle.fused_files(precision) if is_fused else ())
        names.append(str(path.with_suffix(SUFFIX) if is_fused else path))
    return list(dict.fromkeys(names))


def like_bundle(request: SourceOptions, bundle: Bundle | None) -> SourceOptions:
    """Give a checkpoint's request the task, pooling, prompts and language that `bundle` was built with."""
    if bundle is None or not _is_checkpoint(request.model):
        return request
    names = ("pooling", "prompts", "prompt_name", "language", "max_length")
    built_with: dict[str, Any] = {name: bundle.manifest.options.get(name) for name in names}
    return dataclasses.replace(for_task_of(request, bundle), **built_with)


def for_task_of(request: SourceOptions, bundle: Bundle | None) -> SourceOptions:
    """Give a checkpoint's request the bundle's task and any ranking prompt, and leave its other settings alone."""
    if bundle is None or not _is_checkpoint(request.model):
        return request
    manifest, text = bundle.manifest, bundle.manifest.text
    request = dataclasses.replace(request, task=request.task or manifest.task)
    if text is None or text.prompt is None:
        return request
    return dataclasses.replace(
        request,
        prompt=text.prompt,
        score_tokens=tuple(text.score_tokens or ()),
        score_temperature=text.score_temperature,
    )


def first_bundle(names: Iterable[str]) -> Bundle | None:
    return next(filter(None, map(_bundle_of, names)), None)


def _bundle_of(name: str) -> Bundle | None:
    """Return the bundle that `name` is, or is a file of, or else None."""
    path = Path(name)
    folder = path.absolute().parent.parent if path.is_file() or path.suffix == SUFFIX else path
    return open_bundle(folder) if _is_bundle(folder) else None


def load_any(request: SourceOptions) -> LoadedModel:
    path = Path(request.model)
    if path.suffix == SUFFIX and _bundle_of(request.model):
        stock = load_any(dataclasses.replace(request, model=str(path.with_suffix(".onnx"))))
        return dataclasses.replace(stock, name=str(path), is_fused=True)
    if bundle := _bundle_of(request.model):
        path = path if path.is_file() else bundle.model_path()
        file, processor = read_model(path), bundle.processor()
        if processor.generates:
            return _generating_model(path, processor, bundle)
        paddings = processor.paddings or {}
        inputs = [dataclasses.replace(spec, padding=paddings.get(spec.name)) for spec in input_specs(file.model)]
        settings = ModelSettings.of(processor, bundle.folder)
        return LoadedModel(str(path), processor, inputs, output_names(file.model), file.size, path, settings, bundle)
    if request.module is not None and request.module.instance is None and not names_module(request.model):
        request = dataclasses.replace(request, module=None)  # those options are for another of the models
    with tempfile.TemporaryDirectory(prefix="onnxpress-") as folder:
        source = open_source(request, Path(folder))
        settings = ModelSettings.of(source.processor, Path(folder))
    name = request.model if isinstance(source.run, Path) else f"{request.model} (PyTorch)"
    return LoadedModel(
        name, source.processor, source.inputs, source.outputs, source.size, source.run, settings, None, source.completed
    )


def _generating_model(path: Path, processor: Processor, bundle: Bundle) -> LoadedModel:
    """Load a generative model, listing only the prompt's inputs, since its runner manages the key/value cache."""
    if path.name.startswith("encoder_"):
        raise OnnxpressError(f"{path} is half of a model. Name its decoder's file, or the bundle.")
    files = [read_model(part) for part in (path, encoder_beside(path)) if part]
    prompt = [spec for spec in input_specs(files[-1].model) if spec.name in _PROMPT_INPUTS]
    inputs = [dataclasses.replace(spec, shape=(BATCH, LENGTH)) if len(spec.shape) == 2 else spec for spec in prompt]
    size, settings = sum(file.size for file in files), ModelSettings.of(processor, bundle.folder)
    return LoadedModel(str(path), processor, inputs, processor.task.outputs, size, path, settings, bundle)
