"""Open a bundle. Each file is held to its hash when it is first asked for: a damaged one may well run, and be wrong."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeVar

from onnxpress.bundle.manifest import MANIFEST, Manifest, has_hash, read_manifest
from onnxpress.bundle.staging import finish_publishing, is_publishing
from onnxpress.disk.failures import way_out
from onnxpress.errors import OnnxpressError, first_line
from onnxpress.graph.parts import encoder_beside
from onnxpress.samples.sample import Kind
from onnxpress.tasks import find_task
from onnxpress.tasks.encoding.audio import AudioEncoder
from onnxpress.tasks.encoding.image import ImageEncoder
from onnxpress.tasks.encoding.text import TextEncoder
from onnxpress.tasks.feeding.ctc import CtcFeeder
from onnxpress.tasks.feeding.towers import TowersFeeder
from onnxpress.tasks.frontend import Encoder, Frontend
from onnxpress.tasks.generation.feeders import generating_feeder
from onnxpress.tasks.padding import read_paddings
from onnxpress.tasks.task import Task, has_independent_labels
from onnxpress.verdicts import default_file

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
        """Unless `hashed` is False, all of the model's files are checked first."""
        model = self.manifest.models.get(precision or self.default_precision)
        if model is None:
            raise OnnxpressError(
                f"{self.folder} has no {precision} file, only {', '.join(self.manifest.models)}. Choose one of "
                "those, or build it again."
            )
        if not (self.folder / model.path).is_file():
            raise OnnxpressError(f"{self.folder / model.path} is missing. Copy or build the bundle again.")
        if hashed:
            graphs = [part.as_posix() for part in (Path(model.path), encoder_beside(Path(model.path))) if part]
            data = [name for name in self.manifest.hashes if name.startswith(tuple(f"{g}_data" for g in graphs))]
            self.refuse_damaged([*graphs, *data])
        return self.folder / model.path

    def fault(self, name: str) -> str | None:
        """What is wrong with one of the files, in words that can follow its name."""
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

    def frontend(self) -> Frontend:
        task = find_task(self.manifest.task, any(encoder_beside(Path(m.path)) for m in self.manifest.models.values()))
        try:
            config = json.loads(self._text("config.json"))
            named = config["id2label"] if task.has_labels else {}
            labels = [str(named[str(index)]) for index in range(len(named))]
            encoder, paddings = self._encoder(task, config, labels), read_paddings(config)
        except (OSError, ValueError, KeyError, TypeError) as error:
            raise OnnxpressError(
                f"A file of {self.folder} is missing or damaged ({first_line(error)}). Copy or build the bundle again."
            ) from error
        return Frontend(task, encoder, labels, has_independent_labels(config), paddings)

    def _encoder(self, task: Task, config: Mapping[str, Any], labels: Sequence[str]) -> Encoder:
        settings = self.manifest.text
        if task.generates and settings is not None:
            text, rules = TextEncoder(self._text("tokenizer.json"), settings), self._text("generation_config.json")
            audio = (
                AudioEncoder(json.loads(self._text("preprocessor_config.json"))) if task.kind is Kind.AUDIO else None
            )
            return generating_feeder(task, text, json.loads(rules), audio)
        if task.kind not in (Kind.IMAGE, Kind.AUDIO):
            return None if settings is None else TextEncoder(self._text("tokenizer.json"), settings)
        preprocessor = json.loads(self._text("preprocessor_config.json"))
        if task.kind is Kind.AUDIO:
            return CtcFeeder(AudioEncoder(preprocessor), self._text("tokenizer.json"), config)
        if settings is None:
            return ImageEncoder(preprocessor)
        return TowersFeeder(self._text("tokenizer.json"), settings, ImageEncoder(preprocessor), labels)

    def _text(self, name: str) -> str:
        self.refuse_damaged([name])
        return (self.folder / name).read_text(encoding="utf-8-sig")


def open_bundle(folder: Path) -> Bundle:
    try:
        finish_publishing(folder)
        return Bundle(folder, read_manifest(folder))
    except OSError as error:
        raise OnnxpressError(f"Cannot read {folder}: {error.strerror}. {way_out(error)}.") from error


def read_one_version(folder: Path, read: Callable[[Bundle], Read]) -> Read:
    """What `read` makes of the bundle. If a build replaces that meanwhile, `read` starts again on the new one."""
    while True:
        before = _version(folder)
        bundle = open_bundle(folder)
        try:
            result = read(bundle)
        except OnnxpressError:
            if _is_still(folder, before):
                raise
        else:
            if _is_still(folder, before):
                return result


def _version(folder: Path) -> tuple[int, int] | None:
    try:
        status = (folder / MANIFEST).stat()
    except OSError:
        return None
    return status.st_ino, status.st_mtime_ns


def _is_still(folder: Path, version: tuple[int, int] | None) -> bool:
    # In this order: a move that has begun is either under way still, or has replaced the manifest.
    return not is_publishing(folder) and _version(folder) == version
