"""Open a bundle."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxpress.bundle.manifest import Manifest, read_manifest
from onnxpress.bundle.staging import finish_publishing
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
from onnxpress.tasks.task import Task


@dataclass(frozen=True)
class Bundle:
    folder: Path
    manifest: Manifest

    @property
    def default_precision(self) -> str:
        """The first that was asked for, passing over fp32 if there is another."""
        return next((name for name in self.manifest.models if name != "fp32"), "fp32")

    def model_path(self, precision: str | None = None) -> Path:
        model = self.manifest.models.get(precision or self.default_precision)
        if model is None:
            raise OnnxpressError(
                f"{self.folder} has no {precision} file, only {', '.join(self.manifest.models)}. Choose one of "
                "those, or build it again."
            )
        if not (self.folder / model.path).is_file():
            raise OnnxpressError(f"{self.folder / model.path} is missing. Copy or build the bundle again.")
        return self.folder / model.path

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
        return Frontend(task, encoder, labels, config.get("problem_type") == "multi_label_classification", paddings)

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
        return (self.folder / name).read_text(encoding="utf-8-sig")


def open_bundle(folder: Path) -> Bundle:
    finish_publishing(folder)
    return Bundle(folder, read_manifest(folder))
