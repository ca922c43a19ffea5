"""The table from tasks to their exporters, and how a checkpoint's task is told from its files."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from onnxpress.errors import OnnxpressError
from onnxpress.export.sentence_folder import MODULES, MULTI_VECTOR, SPARSE, is_cross_encoder, sentence_kind
from onnxpress.export.source import SourceOptions
from onnxpress.json_files import read_settings
from onnxpress.runtime import tasks
from onnxpress.runtime.processors.processor import Task
from onnxpress.runtime.sample import Kind
from onnxpress.runtime.tasks import find_task


@dataclass(frozen=True)
class Exporter:
    task: Task
    module: str  # in `export.checkpoints`, with a function `export`; named, since importing it loads PyTorch
    auto_class: str  # the Transformers class that loads such a checkpoint, without "AutoModel"
    heads: tuple[str, ...] = ()  # how the names of its architectures end
    has_labels: bool = False  # config.json names its classes, and --labels renames them
    pools: bool = False  # it pools tokens or patches into a vector

    @property
    def takes_any_graph(self) -> bool:
        """Whether an .onnx file or a module can serve. For the others, processing is learnt from the checkpoint."""
        return self.module in ("encoders", "sentences")


_SEQUENCE = "ForSequenceClassification"
EXPORTERS = (
    Exporter(tasks.text_classification.TASK, "encoders", _SEQUENCE, (_SEQUENCE,), has_labels=True),
    Exporter(
        tasks.token_classification.TASK,
        "encoders",
        "ForTokenClassification",
        ("ForTokenClassification",),
        has_labels=True,
    ),
    Exporter(tasks.question_answering.TASK, "encoders", "ForQuestionAnswering", ("ForQuestionAnswering",)),
    Exporter(tasks.fill_mask.TASK, "encoders", "ForMaskedLM", ("ForMaskedLM",)),
    Exporter(tasks.text_ranking.TASK, "sentences", _SEQUENCE),
    Exporter(tasks.zero_shot_classification.TASK, "entailment", _SEQUENCE, has_labels=True),
    Exporter(tasks.feature_extraction.TASK, "sentences", "", pools=True),
    Exporter(tasks.sparse_embedding.TASK, "sparse", "ForMaskedLM"),
    Exporter(tasks.multi_vector_embedding.TASK, "multi_vector", ""),
    Exporter(
        tasks.image_classification.TASK,
        "encoders",
        "ForImageClassification",
        ("ForImageClassification", "ForImageClassificationWithTeacher"),
        has_labels=True,
    ),
    Exporter(tasks.image_feature_extraction.TASK, "encoders", "", pools=True),
    Exporter(
        tasks.zero_shot_image_classification.TASK, "dual_encoders", "ForZeroShotImageClassification", has_labels=True
    ),
    Exporter(tasks.object_detection.TASK, "detectors", "ForObjectDetection", ("ForObjectDetection",), has_labels=True),
    Exporter(
        tasks.audio_classification.TASK,
        "speech",
        "ForAudioClassification",
        (_SEQUENCE, "ForAudioClassification"),
        has_labels=True,
    ),
    Exporter(tasks.ctc.TASK, "ctc", "ForCTC", ("ForCTC",)),
    Exporter(tasks.generation.TEXT, "generative", "ForCausalLM", ("ForCausalLM", "LMHeadModel")),
    Exporter(tasks.generation.TEXT_TO_TEXT, "generative", "ForSeq2SeqLM"),
    Exporter(tasks.generation.SPEECH_TO_TEXT, "generative", "ForSpeechSeq2Seq"),
    Exporter(tasks.generation.IMAGE_TO_TEXT, "generative", "ForImageTextToText", ("VisionEncoderDecoderModel",)),
    Exporter(tasks.tensors.TASK, "", ""),
)
_BY_SENTENCE_KIND = {SPARSE: tasks.sparse_embedding.TASK, MULTI_VECTOR: tasks.multi_vector_embedding.TASK}


def is_timm(config: Mapping[str, Any]) -> bool:
    return "pretrained_cfg" in config


def exporter_of(task: Task) -> Exporter:
    return next(exporter for exporter in EXPORTERS if exporter.task is task)


def architecture_of(config: Mapping[str, Any]) -> str:
    return str((config.get("architectures") or ["Model"])[0])


def detect_task(options: SourceOptions, folder: Path, config: Mapping[str, Any]) -> Task:
    if options.task is not None:
        return find_task(options.task, bool(config.get("is_encoder_decoder")))
    if is_timm(config):
        return tasks.image_classification.TASK if config.get("num_classes") else tasks.image_feature_extraction.TASK
    if (kind := sentence_kind(folder)) in _BY_SENTENCE_KIND:
        return _BY_SENTENCE_KIND[kind]
    architecture = architecture_of(config)
    if architecture.endswith("ForObjectDetection") and "text_config" in config:
        raise OnnxpressError(
            f"{options.model} is a {architecture}, which finds the objects that a text names. That task, "
            "zero-shot-object-detection, is not supported. Export it with another tool, and give the .onnx file."
        )
    hears = "conv_stride" in config or "num_mel_bins" in config
    hears = hears or "sampling_rate" in read_settings(folder / "preprocessor_config.json")
    # Models of text and of sound name their heads alike.
    fitting = [item.task for item in EXPORTERS if architecture.endswith(item.heads)]
    task = min(fitting, key=lambda task: (task.kind is Kind.AUDIO) != hears, default=None)
    is_classifier = task is tasks.text_classification.TASK
    # The Trainer marks any head with one output as a regression, so a ranker is also told by what else saved it.
    was_ranker = is_cross_encoder(folder) or any(key.startswith(("sbert_ce", "sentence_trans")) for key in config)
    has_one_output = len(config.get("id2label") or "01") == 1
    if is_classifier and has_one_output and (was_ranker or config.get("problem_type") != "regression"):
        return tasks.text_ranking.TASK
    classes = list(map(str, (config.get("id2label") or {}).values()))
    renames = options.labels is not None and len(options.labels) == len(classes)
    is_nli = is_classifier and tasks.zero_shot_classification.entailment_class(classes) is not None
    if (
        is_nli
        and not was_ranker
        and not renames
        and config.get("problem_type") in (None, "single_label_classification")
    ):
        return tasks.zero_shot_classification.TASK
    if is_cross_encoder(folder) and not is_classifier:
        return tasks.text_ranking.TASK
    if (folder / MODULES).is_file() and not is_classifier:
        return tasks.feature_extraction.TASK
    if config.get("is_encoder_decoder") and architecture.endswith(("ForConditionalGeneration", "MTModel", "HeadModel")):
        return tasks.generation.SPEECH_TO_TEXT if hears else tasks.generation.TEXT_TO_TEXT
    if task is not None:
        return task
    if architecture.endswith(("Model", "WithProjection")) and not architecture.endswith("HeadModel"):
        if "conv_stride" in config:
            raise OnnxpressError(
                f"{options.model} is a {architecture}, which takes sound but has no head to transcribe it. Use a "
                "checkpoint that was fine-tuned with CTC, or export it with another tool and give the .onnx file."
            )
        sees = "vision_config" in config or "image_size" in config or "num_channels" in config
        return tasks.image_feature_extraction.TASK if sees else tasks.feature_extraction.TASK
    names = dict.fromkeys(exporter.task.name for exporter in EXPORTERS if exporter.module)
    raise OnnxpressError(
        f"{options.model} is a {architecture}, whose task is not supported. The tasks are {', '.join(names)}; if one "
        "of them fits, name it with --task."
    )
