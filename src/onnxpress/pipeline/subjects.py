"""Any model that `verify` or `bench` may be given: a bundle, an ONNX file, or something to run in PyTorch."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from pathlib import Path

from onnxpress.bundle.manifest import MANIFEST
from onnxpress.bundle.reading import open_bundle
from onnxpress.graph.ports import InputSpec, input_specs, output_names
from onnxpress.graph.reading import read_model
from onnxpress.measure.session import Session
from onnxpress.sources.module_request import names_module
from onnxpress.sources.opening import open_source
from onnxpress.sources.source import SourceRequest
from onnxpress.tasks.frontend import Frontend, Runner


@dataclass(frozen=True)
class Subject:
    name: str
    frontend: Frontend
    inputs: list[InputSpec]
    outputs: tuple[str, ...]
    size: int
    model: Runner | Path

    def open(self, providers: tuple[str, ...], threads: int | None) -> Runner:
        if isinstance(self.model, Path):
            return Session(self.model, providers, threads)
        from onnxpress.sources.torch_export import use_threads  # torch is loaded already

        use_threads(threads)
        return self.model


def is_bundle(path: Path) -> bool:
    return (path / MANIFEST).is_file()


def bundle_files(name: str) -> list[str]:
    """The path of each model in the bundle `name`, or `name` itself if that is no bundle."""
    if not is_bundle(Path(name)):
        return [name]
    bundle = open_bundle(Path(name))
    return [str(bundle.model_path(precision)) for precision in bundle.manifest.models]


def open_subject(request: SourceRequest) -> Subject:
    path = Path(request.model)
    folder = path.absolute().parent.parent if path.is_file() else path
    if is_bundle(folder):
        bundle = open_bundle(folder)
        path = path if path.is_file() else bundle.model_path()
        file, frontend = read_model(path), bundle.frontend()
        paddings = frontend.paddings or {}
        inputs = [dataclasses.replace(spec, padding=paddings.get(spec.name)) for spec in input_specs(file.model)]
        return Subject(str(path), frontend, inputs, output_names(file.model), file.size, path)
    if request.module is not None and request.module.instance is None and not names_module(request.model):
        request = dataclasses.replace(request, module=None)  # those options are for another of the models
    source = open_source(request)
    name = request.model if isinstance(source.run, Path) else f"{request.model} (PyTorch)"
    return Subject(name, source.frontend, source.inputs, source.outputs, source.size, source.run)
