"""A label for an image."""

from __future__ import annotations

from onnxpress.samples.sample import Kind
from onnxpress.tasks.scoring import ACCURACY, classify, same_label
from onnxpress.tasks.task import Task

TASK = Task(
    "image-classification",
    Kind.IMAGE,
    "AutoModelForImageClassification",
    outputs=("logits",),
    read=lambda outputs, tokens, vocabulary: outputs["logits"],
    predict=classify,
    measure="label agreement",
    agreement=same_label,
    budget=0.95,  # among a thousand classes, near ties are common
    counts_samples=True,
    scorer=ACCURACY,
    has_labels=True,
)
