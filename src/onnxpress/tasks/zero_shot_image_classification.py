"""The best of any labels for an image."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from onnxpress.errors import OnnxpressError
from onnxpress.graph.tensors import Array
from onnxpress.results import Prediction
from onnxpress.samples.built_in import built_in_candidates
from onnxpress.samples.sample import Kind
from onnxpress.tasks.scoring import ACCURACY, classify, same_label
from onnxpress.tasks.task import Answer, Task, Usage, Vocabulary


def _predict(answer: Answer, vocabulary: Vocabulary) -> Prediction:
    return classify(answer, dataclasses.replace(vocabulary, labels=answer.sample.candidates or vocabulary.labels))


def _as_choices(answers: Sequence[Answer]) -> list[Answer]:
    """Even where each label has a score of its own, nearly all say no, and the answer is the best of them."""
    return [dataclasses.replace(answer, independent=False) for answer in answers]


def _hits(answers: Sequence[Answer], vocabulary: Vocabulary) -> Array:
    is_numbered = any((answer.sample.label or "").isdecimal() for answer in answers)
    if is_numbered and vocabulary.labels == built_in_candidates("default"):
        raise OnnxpressError("they are numbers, and no --labels gave their names")
    return ACCURACY.tally(_as_choices(answers), vocabulary)


TASK = Task(
    "zero-shot-image-classification",
    Kind.IMAGE,
    "AutoModelForZeroShotImageClassification",
    outputs=("logits_per_image", "text_embeds", "image_embeds"),
    read=lambda outputs, tokens, vocabulary: outputs["logits_per_image"],
    predict=_predict,
    measure="label agreement",
    agreement=lambda expected, actual: same_label(_as_choices(expected), _as_choices(actual)),
    budget=0.95,  # where no label fits, near ties are common
    usage=Usage('["photo.jpg"], labels=["a cat", "a dog"]', "labels[0]"),
    counts_samples=True,
    scorer=dataclasses.replace(ACCURACY, tally=_hits),
    has_labels=True,
    takes_candidates=True,
)
