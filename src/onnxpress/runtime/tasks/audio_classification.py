"""A label for a recording."""

from __future__ import annotations

from onnxpress.runtime.processors.audio import AudioProcessor
from onnxpress.runtime.sample import Columns, Kind
from onnxpress.runtime.tasks.scoring import ACCURACY, SAME_LABEL, SAME_VALUES, class_by_class, classify, same_label
from onnxpress.runtime.tasks.task import Metric, Task, Usage

TASK = Task(
    name="audio-classification",
    processor=AudioProcessor,
    columns=Columns(Kind.AUDIO, ("audio", "label")),
    predict=classify,
    metric=Metric("label agreement", same_label, 0.95, SAME_LABEL, counts_samples=True),
    regression=SAME_VALUES,
    pruned_metric=class_by_class,
    scorer=ACCURACY,
    usage=Usage('["sound.wav"]', "labels[0]"),
)
