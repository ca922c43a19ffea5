"""The registry of tasks. Each defines its inputs, how its outputs are read, and how two models are compared."""

from __future__ import annotations

from onnxpress.errors import unknown_choice
from onnxpress.runtime.processors.processor import Task
from onnxpress.runtime.tasks import (
    classification,
    ctc,
    feature_extraction,
    fill_mask,
    generation,
    image_feature_extraction,
    multi_vector_embedding,
    object_detection,
    question_answering,
    sparse_embedding,
    tensors,
    text_ranking,
    token_classification,
    zero_shot_classification,
    zero_shot_image_classification,
)

TASKS = (
    classification.TEXT,
    token_classification.TASK,
    question_answering.TASK,
    fill_mask.TASK,
    text_ranking.TASK,
    zero_shot_classification.TASK,
    feature_extraction.TASK,
    sparse_embedding.TASK,
    multi_vector_embedding.TASK,
    classification.IMAGE,
    image_feature_extraction.TASK,
    zero_shot_image_classification.TASK,
    object_detection.TASK,
    classification.AUDIO,
    ctc.TASK,
    generation.TEXT,
    generation.TEXT_TO_TEXT,
    generation.SPEECH_TO_TEXT,
    generation.IMAGE_TO_TEXT,
    tensors.TASK,
)


def find_task(name: str, has_decoder: bool = False) -> Task:
    """Look up a task by name. `has_decoder` chooses between CTC and encoder-decoder speech recognition."""
    named = [task for task in TASKS if task.name == name]
    if not named:
        raise unknown_choice("task", name, dict.fromkeys(task.name for task in TASKS))
    return next((task for task in named if task.processor.generates == has_decoder), named[0])
