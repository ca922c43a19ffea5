"""A label for a text, or for a pair of texts."""

from __future__ import annotations

from onnxpress.answer_kinds import LABELS
from onnxpress.runtime.answer import Metric
from onnxpress.runtime.processors.processor import Task, Usage
from onnxpress.runtime.processors.text import PairProcessor
from onnxpress.runtime.sample import TEXTS_OR_PAIRS
from onnxpress.runtime.tasks.scoring import (
    ACCURACY,
    SAME_LABEL,
    SAME_VALUES,
    class_by_class,
    class_decisions,
    classify,
    same_label,
)

_EXAMPLE = '["The parcel came a day early."]'

TASK = Task(
    name="text-classification",
    processor=PairProcessor,
    columns=TEXTS_OR_PAIRS,
    predict=classify,
    answer=LABELS,
    metric=Metric("label agreement", same_label, 0.98, SAME_LABEL, counts_samples=True),
    regression=SAME_VALUES,
    pruned_metric=class_by_class,
    scorer=ACCURACY,
    has_labels=True,
    takes_any_graph=True,
    decisions=class_decisions,
    usage=Usage(_EXAMPLE, tokenizer_arguments=_EXAMPLE, browser_arguments=_EXAMPLE),
)
