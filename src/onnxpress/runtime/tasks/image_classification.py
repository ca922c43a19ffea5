"""A label for an image."""

from __future__ import annotations

from onnxpress.runtime.processors.image import ImageProcessor
from onnxpress.runtime.sample import IMAGES
from onnxpress.runtime.tasks.scoring import ACCURACY, SAME_LABEL, SAME_VALUES, class_by_class, classify, same_label
from onnxpress.runtime.tasks.task import Metric, Task, Usage

TASK = Task(
    name="image-classification",
    processor=ImageProcessor,
    columns=IMAGES,
    predict=classify,
    # Near ties are common among many classes.
    metric=Metric("label agreement", same_label, 0.95, SAME_LABEL, counts_samples=True),
    regression=SAME_VALUES,
    pruned_metric=class_by_class,
    scorer=ACCURACY,
    usage=Usage('["photo.jpg"]', "labels[0]", browser_arguments='["photo.jpg"]'),
)
