"""Open a bundle. Each file's hash is checked on first use, since a damaged file may run and give wrong answers."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath
from typing import TypeVar

from onnxpress.disk.files import file_version, way_out
from onnxpress.errors import OnnxpressError, first_line
from onnxpress.precisions import default_file
from onnxpress.runtime.fused.program import SUFFIX
from onnxpress.runtime.generation.ports import encoder_beside
from onnxpress.runtime.manifest import MANIFEST, Manifest, has_hash, read_manifest
from onnxpress.runtime.processors.model_files import ModelFiles
from onnxpress.runtime.processors.processor import Processor
from onnxpress.runtime.publishing import finish_publishing, is_publishing
from onnxpress.runtime.tasks import find_task

Read = TypeVar("Read")


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest
    _whole: set[str] = field(default_factory=set, compare=False, repr=False)  # so that no file is hashed twice

    @property
    def default_precision(self) -> str:
        return default_file({precision: model.passed for precision, model in self.manifest.models.items()})

    def model_path(self, precision: str | None = None, hashed: bool = True) -> Path:
        """Return the path of a precision's ONNX file, after checking its files' hashes unless `hashed` is False."""
        precision = precision or self.default_precision
        model = self.manifest.models.get(precision)
        if model is None:
            raise OnnxpressError(
                f"{self.folder} has no {precision} file, only {', '.join(self.manifest.models)}. Choose one of "
                "those, or build it again."
            )
        if not (self.folder / model.path).is_file():
            raise OnnxpressError(f"{self.folder / model.path} is missing. Copy or build the bundle again.")
        if hashed:
            self.refuse_damaged(self.model_files(precision))
        return self.folder / model.path

    def model_files(self, precision: str) -> list[str]:
        path = Path(self.manifest.models[precision].path)
        graphs = [part.as_posix() for part in (path, encoder_beside(path)) if part]
        return graphs + [name for name in self.manifest.hashes if name.startswith(tuple(f"{g}_data" for g in graphs))]

    def fused_files(self, precision: str) -> list[str]:
        """List the fused engine's programs and small graphs. Their weights are in `model_files`."""
        graphs = (PurePosixPath(name) for name in self.model_files(precision) if name.endswith(".onnx"))
        starts = tuple(str(graph.with_suffix(SUFFIX)) for graph in graphs)
        return [name for name in self.manifest.hashes if name.startswith(starts)]

    def fault(self, name: str) -> str | None:
        """Return "has changed" or "is missing" if a file fails its hash check, and otherwise None."""
        path = self.folder / name
        try:
            if name not in self._whole and not has_hash(path, self.manifest.hashes.get(name, "")):
                return "has changed" if path.is_file() else "is missing"
        except OSError as error:
            raise OnnxpressError(f"Cannot read {path}: {error.strerror}. {way_out(error)}.") from error
        self._whole.add(name)
        return None

    def refuse_damaged(self, names: Iterable[str]) -> None:
        for name in names:
            if fault := self.fault(name):
                raise OnnxpressError(f"{self.folder / name} {fault}. Copy or build the bundle again.")

    def processor(self) -> Processor:
        files = ModelFiles(self._text, self.manifest.text, self.manifest.answers)
        try:
            task = find_task(self.manifest.task, bool(files.json("config.json").get("is_encoder_decoder")))
            return task.processor(task, files)
        except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
            raise OnnxpressError(
                f"A file of {self.folder} is missing or damaged ({first_line(error)}). Copy or build the bundle again."
            ) from error

    def _text(self, name: str) -> str:
        self.refuse_damaged([name])
        return (self.folder / name).read_text(encoding="utf-8-sig")


def open_bundle(folder: Path) -> Bundle:
    try:
        finish_publishing(folder)
        return Bundle(folder, read_manifest(folder))
    except OSError as error:
        raise OnnxpressError(f"Cannot read {folder}: {error.strerror}. {way_out(error)}.") from error


def open_processor(folder: Path) -> Processor:
    """Open a bundle's processor. The bundle may be unfinished, with its config files but no model yet."""
    return open_bundle(folder).processor()


def read_one_version(folder: Path, read: Callable[[Bundle], Read]) -> Read:
    """Return `read(bundle)`, retrying if a build replaces the bundle in the meantime."""
    while True:
        before = file_version(folder / MANIFEST)
        bundle = open_bundle(folder)
        try:
            result = read(bundle)
        except OnnxpressError:
            if _is_still(folder, before):
                raise
        else:
            if _is_still(folder, before):
                return result


def _is_still(folder: Path, version: object) -> bool:
    # The order matters: a move that has begun is either still under way or has already replaced the manifest.
    return not is_publishing(folder) and file_version(folder / MANIFEST) == version
