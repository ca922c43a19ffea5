"""A label for an image."""

from __future__ import annotations

from onnxpress.samples.sample import Kind
from onnxpress.tasks.scoring import ACCURACY, classify, same_label
from onnxpress.tasks.task import Task, Usage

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
    usage=Usage('["photo.jpg"]', "labels[0]", browser_arguments='["photo.jpg"]'),
    heads=("ForImageClassification", "ForImageClassificationWithTeacher"),
    counts_samples=True,
    scorer=ACCURACY,
    has_labels=True,
)
