"""Tell a model's task from its config.json."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onnxpress.errors import OnnxpressError
from onnxpress.sources.source import SourceRequest
from onnxpress.tasks import TASKS, find_task
from onnxpress.tasks.task import Task


def detect_task(request: SourceRequest, folder: Path, config: Mapping[str, Any]) -> Task:
    if request.task is not None:
        return find_task(request.task, bool(config.get("is_encoder_decoder")))
    architecture = str((config.get("architectures") or ["Model"])[0])
    name = next((task.name for task in TASKS if architecture.endswith(task.heads)), None)
    if name == "text-classification" and len(config.get("id2label") or "01") == 1:
        return find_task("text-ranking")
    if (folder / "modules.json").is_file() and name != "text-classification":
        return find_task("feature-extraction")
    if config.get("is_encoder_decoder") and architecture.endswith(("ForConditionalGeneration", "MTModel", "HeadModel")):
        return find_task("automatic-speech-recognition" if "num_mel_bins" in config else "text2text-generation", True)
    if name is not None:
        return find_task(name)
    if architecture.endswith(("Model", "WithProjection")) and not architecture.endswith("HeadModel"):
        if "conv_stride" in config:
            raise OnnxpressError(
                f"{request.model} is a {architecture}, which takes sound but has no head to transcribe it. Use a "
                "checkpoint that was fine-tuned with CTC, or export it with another tool and give the .onnx file."
            )
        sees = "vision_config" in config or "image_size" in config or "num_channels" in config
        return find_task("image-feature-extraction" if sees else "feature-extraction")
    raise OnnxpressError(
        f"{request.model} is a {architecture}, whose task is not supported. The tasks are "
        f"{', '.join(dict.fromkeys(task.name for task in TASKS if task.auto_class))}; if one of them fits, name it "
        "with --task."
    )
