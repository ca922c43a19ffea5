"""The tasks that generate text. Two models are compared by next-token predictions on the original's generated text."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from onnxpress import answer_kinds
from onnxpress.results import Prediction
from onnxpress.runtime.answer import Answer, Metric
from onnxpress.runtime.generation.decoding import log_softmax
from onnxpress.runtime.processors.generation import (
    DecoderProcessor,
    EncoderDecoderProcessor,
    ImageToTextProcessor,
    SpeechProcessor,
)
from onnxpress.runtime.processors.processor import Task, Usage
from onnxpress.runtime.sample import SPEECH, TEXTS, Columns, Kind
from onnxpress.runtime.tasks.scoring import same_label

_SAME_TOKEN = "the same next token at {value:.1%} of the positions in {samples}"


def _divergence(expected: Sequence[Answer], actual: Sequence[Answer]) -> float:
    """Return the mean KL divergence from the original's next-token distribution, in nats per position."""
    total = 0.0
    for right, answer in zip(expected, actual, strict=True):
        theirs, ours = (log_softmax(item.values.astype(np.float64)) for item in (right, answer))
        total += float((np.exp(theirs) * (theirs - ours)).sum())
    return max(total, 0) / sum(len(answer.values) for answer in expected)


TEXT = Task(
    name="text-generation",
    processor=DecoderProcessor,
    columns=TEXTS,
    outputs=("last_logits",),
    read=lambda outputs: outputs["last_logits"],
    predict=lambda answer, processor: Prediction(text=processor.decode(answer.values.argmax(-1).tolist())),
    answer=answer_kinds.TEXT,
    metric=Metric("next token agreement", same_label, 0.9, _SAME_TOKEN, divergence=_divergence),  # near ties are common
    usage=Usage(
        '["Once upon a time"], max_new_tokens=40',
        browser_arguments='"Once upon a time", { max_new_tokens: 40 }',
    ),
)
TEXT_TO_TEXT = dataclasses.replace(
    TEXT,
    name="text2text-generation",
    processor=EncoderDecoderProcessor,
    usage=Usage(
        '["translate English to German: Good morning."]',
        browser_arguments='"translate English to German: Good morning."',
    ),
)
SPEECH_TO_TEXT = dataclasses.replace(
    TEXT_TO_TEXT,
    name="automatic-speech-recognition",
    processor=SpeechProcessor,
    columns=SPEECH,
    decisions=SpeechProcessor.decisions,
    usage=Usage('["speech.wav"]'),
)
IMAGE_TO_TEXT = dataclasses.replace(
    TEXT_TO_TEXT,
    name="image-to-text",
    processor=ImageToTextProcessor,
    columns=Columns(Kind.IMAGE, ("image",)),
    usage=Usage('["photo.jpg"]', browser_arguments='"photo.jpg"'),
)
