"""A label for an image."""

from __future__ import annotations

from onnxpress.answer_kinds import LABELS
from onnxpress.runtime.answer import Metric
from onnxpress.runtime.processors.image import ImageProcessor
from onnxpress.runtime.processors.processor import Task, Usage
from onnxpress.runtime.sample import IMAGES
from onnxpress.runtime.tasks.scoring import (
    ACCURACY,
    SAME_LABEL,
    SAME_VALUES,
    class_by_class,
    class_decisions,
    classify,
    same_label,
)

TASK = Task(
    name="image-classification",
    processor=ImageProcessor,
    columns=IMAGES,
    predict=classify,
    answer=LABELS,
    # Near ties are common among many classes.
    metric=Metric("label agreement", same_label, 0.95, SAME_LABEL, counts_samples=True),
    regression=SAME_VALUES,
    pruned_metric=class_by_class,
    scorer=ACCURACY,
    has_labels=True,
    takes_any_graph=True,
    decisions=class_decisions,
    usage=Usage('["photo.jpg"]', browser_arguments='["photo.jpg"]'),
)
