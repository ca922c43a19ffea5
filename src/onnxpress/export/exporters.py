"""The table of exporters. Each row says which checkpoints it matches, and the first row that matches is used."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from onnxpress.errors import OnnxpressError
from onnxpress.export.clues import Clues
from onnxpress.export.sentence_folder import MULTI_VECTOR, SPARSE
from onnxpress.runtime import tasks
from onnxpress.runtime.processors.processor import Task
from onnxpress.runtime.tasks import TASKS, find_task, generation

Test = Callable[[Clues], bool]


@dataclass(frozen=True)
class Exporter:
    task: Task
    module: str  # a module of `export.checkpoints` with a function `parts`; a name, since importing it loads PyTorch
    auto_class: str  # the Transformers class that loads the checkpoint, without "AutoModel"
    detects: Test  # whether a checkpoint is of this task, when --task is not given
    only_for: Test | None = None  # limits the row to a special kind of checkpoint, even with --task
    takes_prompts: bool = False  # --prompts and --prompt-name apply


def _ends(*heads: str) -> Test:
    return lambda clues: clues.architecture.endswith(heads)


def _ranks(c: Clues) -> bool:
    # The Trainer marks any head with one output as a regression, so a ranker is also recognized by what saved it.
    has_one_score = len(c.classes) == 1 and (c.was_ranker or c.config.get("problem_type") != "regression")
    return has_one_score if c.classifies_texts else c.is_cross_encoder


def _infers(c: Clues) -> bool:
    """Whether the checkpoint was trained for natural language inference, and --labels does not rename its classes."""
    is_renamed = c.options.labels is not None and len(c.options.labels) == len(c.classes)
    is_single_label = c.config.get("problem_type") in (None, "single_label_classification")
    has_entailment = tasks.zero_shot_classification.entailment_class(c.classes) is not None
    return c.classifies_texts and has_entailment and is_single_label and not (c.was_ranker or is_renamed)


def _embeds_texts(c: Clues) -> bool:
    return c.has_modules or (c.has_no_head and not c.takes_images and not c.takes_waveforms)


_RANKING, _TEXT_CLASSES = tasks.text_ranking.TASK, tasks.classification.TEXT
_IMAGE_CLASSES, _IMAGE_VECTORS = tasks.classification.IMAGE, tasks.image_feature_extraction.TASK
_SEQUENCE, _IMAGE, _AUDIO = "ForSequenceClassification", "ForImageClassification", "ForAudioClassification"
EXPORTERS = (
    Exporter(_RANKING, "reranker", "ForCausalLM", lambda c: True, lambda c: c.is_prompted),
    Exporter(_IMAGE_CLASSES, "timm_models", _IMAGE, lambda c: bool(c.config.get("num_classes")), lambda c: c.is_timm),
    Exporter(_IMAGE_VECTORS, "timm_models", "", lambda c: True, lambda c: c.is_timm),
    Exporter(tasks.sparse_embedding.TASK, "sparse", "ForMaskedLM", lambda c: c.saved_as == SPARSE, None, True),
    Exporter(tasks.multi_vector_embedding.TASK, "multi_vector", "", lambda c: c.saved_as == MULTI_VECTOR, None, True),
    Exporter(_RANKING, "sentences", _SEQUENCE, _ranks, takes_prompts=True),
    Exporter(tasks.zero_shot_classification.TASK, "entailment", _SEQUENCE, _infers),
    Exporter(_TEXT_CLASSES, "sentences", _SEQUENCE, lambda c: c.classifies_texts, lambda c: c.is_cross_encoder),
    Exporter(_TEXT_CLASSES, "encoders", _SEQUENCE, lambda c: c.classifies_texts),
    Exporter(tasks.feature_extraction.TASK, "sentences", "", _embeds_texts, takes_prompts=True),
    Exporter(generation.SPEECH_TO_TEXT, "generative", "ForSpeechSeq2Seq", lambda c: c.is_seq2seq and c.takes_audio),
    Exporter(generation.TEXT_TO_TEXT, "generative", "ForSeq2SeqLM", lambda c: c.is_seq2seq),
    Exporter(generation.IMAGE_TO_TEXT, "generative", "ForImageTextToText", _ends("VisionEncoderDecoderModel")),
    Exporter(generation.TEXT, "generative", "ForCausalLM", lambda c: c.is_language_model),
    Exporter(tasks.token_classification.TASK, "encoders", "ForTokenClassification", _ends("ForTokenClassification")),
    Exporter(tasks.question_answering.TASK, "encoders", "ForQuestionAnswering", _ends("ForQuestionAnswering")),
    Exporter(tasks.fill_mask.TASK, "encoders", "ForMaskedLM", _ends("ForMaskedLM")),
    Exporter(_IMAGE_CLASSES, "encoders", _IMAGE, _ends(_IMAGE, f"{_IMAGE}WithTeacher")),
    Exporter(_IMAGE_VECTORS, "encoders", "", lambda c: c.has_no_head and not c.takes_waveforms),
    # Never detected: without --task, a model such as CLIP is built as an image embedder.
    Exporter(tasks.zero_shot_image_classification.TASK, "dual_encoders", "ForZeroShotImageClassification", _ends()),
    Exporter(tasks.object_detection.TASK, "detectors", "ForObjectDetection", _ends("ForObjectDetection")),
    Exporter(tasks.classification.AUDIO, "speech", _AUDIO, _ends(_SEQUENCE, _AUDIO)),
    Exporter(tasks.ctc.TASK, "ctc", "ForCTC", _ends("ForCTC")),
)


def exporter_of(task: Task) -> Exporter:
    """The row for an ordinary checkpoint of this task."""
    return next(row for row in EXPORTERS if row.task is task and row.only_for is None)


def choose_exporter(clues: Clues) -> Exporter:
    name, rows = clues.options.model, [row for row in EXPORTERS if row.only_for is None or row.only_for(clues)]
    if clues.options.task is not None:
        task = find_task(clues.options.task, bool(clues.config.get("is_encoder_decoder")))
        chosen = next((row for row in rows if row.task is task), None)
        if clues.is_timm and not (chosen and chosen.only_for):
            raise OnnxpressError(f"{name} is a timm model, which classifies or embeds images. Leave out --task.")
        if chosen is None:
            raise OnnxpressError(
                f"The task {task.name} is for ONNX files and PyTorch modules. Leave out --task, or choose another."
            )
        return chosen
    if clues.architecture.endswith("ForObjectDetection") and "text_config" in clues.config:
        raise OnnxpressError(
            f"{name} is a {clues.architecture}, which finds the objects that a text names. That task, "
            "zero-shot-object-detection, is not supported. Export it with another tool, and give the .onnx file."
        )
    if chosen := next((row for row in rows if row.detects(clues)), None):
        return chosen
    if clues.has_no_head:
        raise OnnxpressError(
            f"{name} is a {clues.architecture}, which takes sound but has no head to transcribe it. Use a "
            "checkpoint that was fine-tuned with CTC, or export it with another tool and give the .onnx file."
        )
    names = dict.fromkeys(task.name for task in TASKS if task is not tasks.tensors.TASK)
    raise OnnxpressError(
        f"{name} is a {clues.architecture}, whose task is not supported. The tasks are {', '.join(names)}; if one "
        "of them fits, name it with --task."
    )
