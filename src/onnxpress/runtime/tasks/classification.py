"""Classification of a text, a text pair, an image or a recording. A regression head gives values in the same form."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence

import numpy as np

from onnxpress.answer_kinds import LABELS
from onnxpress.call import Feature
from onnxpress.results import Prediction
from onnxpress.runtime.answer import Answer, Metric
from onnxpress.runtime.processors.audio import AudioProcessor
from onnxpress.runtime.processors.image import ImageProcessor
from onnxpress.runtime.processors.processor import Processor, Task, Usage
from onnxpress.runtime.processors.text import PairProcessor
from onnxpress.runtime.sample import IMAGES, TEXTS_OR_PAIRS, Columns, Kind
from onnxpress.runtime.tasks.scoring import ACCURACY, SAME_LABEL, class_decisions, ranked_labels, same_label


def _labels_kept(expected: Sequence[Answer], actual: Sequence[Answer]) -> Iterator[tuple[object, bool]]:
    for a, b in zip(expected, actual, strict=True):
        if a.independent:
            yield from (((label, yes), yes == (b.values[label] > 0)) for label, yes in enumerate(a.values > 0))
        else:
            yield a.values.argmax(), a.values.argmax() == b.values.argmax()


def class_by_class(processor: Processor) -> Metric:
    if processor.is_regression:
        return processor.metric
    names: dict[object, str] = dict(enumerate(processor.labels))
    if processor.is_multi_label or len(names) == 1:
        names = {(at, yes): name if yes else f"not {name}" for at, name in names.items() for yes in (True, False)}
    return dataclasses.replace(processor.metric, classes=_labels_kept, class_names=names)


def _same_values(expected: Sequence[Answer], actual: Sequence[Answer]) -> float:
    """Return R squared against the original's values, for the output that agrees least."""
    right, found = (np.array([answer.values for answer in answers], np.float64) for answers in (expected, actual))
    spread = np.where(right.var(0) > 0, right.var(0), np.square(right).mean(0))  # one sample has no variance
    return max(1 - float((np.square(found - right).mean(0) / np.maximum(spread, 1e-30)).max()), 0)


def classify(answer: Answer, processor: Processor) -> Prediction:
    labels = ranked_labels(answer, processor.labels, processor.settings.activation)
    return Prediction(labels=labels, score=labels[0].score if processor.is_regression and len(labels) == 1 else None)


_EXAMPLE = '["The parcel came a day early."]'

TEXT = Task(
    name="text-classification",
    processor=PairProcessor,
    columns=TEXTS_OR_PAIRS,
    predict=classify,
    answer=LABELS,
    metric=Metric("label agreement", same_label, 0.98, SAME_LABEL, counts_samples=True),
    regression=Metric("R squared", _same_values, 0.99, "an R squared of {value:.4f} on {samples}"),
    pruned_metric=class_by_class,
    scorer=ACCURACY,
    has_labels=True,
    takes_any_graph=True,
    features=(Feature.LENGTHS,),
    decisions=class_decisions,
    usage=Usage(_EXAMPLE, tokenizer_arguments=_EXAMPLE, browser_arguments=_EXAMPLE),
)
IMAGE = dataclasses.replace(
    TEXT,
    name="image-classification",
    processor=ImageProcessor,
    columns=IMAGES,
    features=(),
    metric=dataclasses.replace(TEXT.metric, least=0.95),  # near ties are common among many classes
    usage=Usage('["photo.jpg"]', browser_arguments='["photo.jpg"]'),
)
AUDIO = dataclasses.replace(
    IMAGE,
    name="audio-classification",
    processor=AudioProcessor,
    columns=Columns(Kind.AUDIO, ("audio", "label")),
    takes_any_graph=False,
    decisions=lambda processor: class_decisions(processor) | processor.extractor.decisions(),
    usage=Usage('["sound.wav"]'),
)
