"""A label for a recording."""

from __future__ import annotations

from onnxpress.answer_kinds import LABELS
from onnxpress.runtime.answer import Metric
from onnxpress.runtime.processors.audio import AudioProcessor
from onnxpress.runtime.processors.processor import Task, Usage
from onnxpress.runtime.sample import Columns, Kind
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
    name="audio-classification",
    processor=AudioProcessor,
    columns=Columns(Kind.AUDIO, ("audio", "label")),
    predict=classify,
    answer=LABELS,
    metric=Metric("label agreement", same_label, 0.95, SAME_LABEL, counts_samples=True),
    regression=SAME_VALUES,
    pruned_metric=class_by_class,
    scorer=ACCURACY,
    has_labels=True,
    decisions=lambda processor: class_decisions(processor) | processor.extractor.decisions(),
    usage=Usage('["sound.wav"]'),
)
