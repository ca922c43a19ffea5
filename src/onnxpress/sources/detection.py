"""Tell a model's task and labels from its config.json."""

from __future__ import annotations

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from onnxpress.errors import OnnxpressError
from onnxpress.sources.source import SourceRequest
from onnxpress.tasks import TASKS, find_task
from onnxpress.tasks.task import Task

# Transformers names each class after its head.
_HEADS = {
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForQuestionAnswering": "question-answering",
    "ForMaskedLM": "fill-mask",
    "ForImageClassification": "image-classification",
    "ForImageClassificationWithTeacher": "image-classification",
    "ForCTC": "automatic-speech-recognition",
    "ForCausalLM": "text-generation",
    "LMHeadModel": "text-generation",
}


def detect_task(request: SourceRequest, folder: Path, config: Mapping[str, Any]) -> Task:
    if request.task is not None:
        return find_task(request.task, bool(config.get("is_encoder_decoder")))
    architecture = str((config.get("architectures") or ["Model"])[0])
    name = next((task for head, task in _HEADS.items() if architecture.endswith(head)), None)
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


def class_names(request: SourceRequest, task: Task, config: Mapping[str, Any]) -> tuple[str, ...]:
    """The user's names for the classes if there are any, else the model's."""
    if not task.has_labels:
        if request.labels is not None:
            raise OnnxpressError(f"{task.name} has no classes to name. Leave out --labels.")
        return ()
    named = {int(index): str(name) for index, name in (config.get("id2label") or {}).items()}
    own = tuple(named.get(index, f"LABEL_{index}") for index in range(len(named) or config.get("num_labels", 2)))
    if request.labels is None:
        return own
    if len(request.labels) != len(own):
        shown = ", ".join(own[:12]) + (", ..." if len(own) > 12 else "")
        raise OnnxpressError(
            f"--labels gives {len(request.labels)} names, but the model has {len(own)} classes ({shown}). "
            "Give one name for each, in that order."
        )
    if "" in request.labels or len(set(request.labels)) < len(own):
        raise OnnxpressError("--labels has a name that is empty or given twice. Give each class a name of its own.")
    return request.labels


def write_config(bundle: Path, config: Mapping[str, Any], labels: tuple[str, ...]) -> None:
    public = {key: value for key, value in config.items() if key != "_name_or_path"}  # it may be the user's path
    if labels:
        public |= {"id2label": dict(enumerate(labels)), "label2id": {name: index for index, name in enumerate(labels)}}
    (bundle / "config.json").write_text(json.dumps(public, indent=2) + "\n", encoding="utf-8")


def has_independent_labels(config: Mapping[str, Any]) -> bool:
    return config.get("problem_type") == "multi_label_classification"
