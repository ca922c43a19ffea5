"""A label for an image."""

from __future__ import annotations

from onnxpress.runtime.processors.image import ImageProcessor
from onnxpress.runtime.sample import IMAGES
from onnxpress.runtime.tasks.scoring import ACCURACY, classify, same_label
from onnxpress.runtime.tasks.task import Metric, Task, Usage

TASK = Task(
    name="image-classification",
    processor=ImageProcessor,
    columns=IMAGES,
    predict=classify,
    metric=Metric("label agreement", same_label, 0.95, counts_samples=True),  # near ties are common among many classes
    scorer=ACCURACY,
    usage=Usage('["photo.jpg"]', "labels[0]", browser_arguments='["photo.jpg"]'),
)
