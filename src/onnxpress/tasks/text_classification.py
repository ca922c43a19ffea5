"""A label for a text, or for a pair of texts."""

from __future__ import annotations

from onnxpress.samples.sample import Kind
from onnxpress.tasks.scoring import ACCURACY, classify, same_label
from onnxpress.tasks.task import Task, Usage

_EXAMPLE = '["The parcel came a day early."]'

TASK = Task(
    "text-classification",
    Kind.TEXT,
    "AutoModelForSequenceClassification",
    outputs=("logits",),
    read=lambda outputs, tokens, vocabulary: outputs["logits"],
    predict=classify,
    measure="label agreement",
    agreement=same_label,
    budget=0.98,
    usage=Usage(_EXAMPLE, "labels[0]", tokenizer_arguments=_EXAMPLE, browser_arguments=_EXAMPLE),
    heads=("ForSequenceClassification",),
    counts_samples=True,
    scorer=ACCURACY,
    has_labels=True,
)
