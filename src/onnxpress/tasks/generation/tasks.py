"""The tasks that generate. Two models are compared by what each expects next, along the original's own text."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np

from onnxpress.graph.tensors import Array
from onnxpress.results import Prediction
from onnxpress.samples.sample import Kind
from onnxpress.tasks.scoring import same_label
from onnxpress.tasks.task import Answer, Task, Usage


def _log_shares(logits: Array) -> Array:
    lowered = logits.astype(np.float64) - logits.max(-1, keepdims=True)
    result: Array = lowered - np.log(np.exp(lowered).sum(-1, keepdims=True))
    return result


def _divergence(expected: Sequence[Answer], actual: Sequence[Answer]) -> float:
    """KL, in nats for each position."""
    total = 0.0
    for right, answer in zip(expected, actual, strict=True):
        theirs, ours = _log_shares(right.values), _log_shares(answer.values)
        total += float((np.exp(theirs) * (theirs - ours)).sum())
    return max(total, 0) / sum(len(answer.values) for answer in expected)


TEXT = Task(
    "text-generation",
    Kind.TEXT,
    "AutoModelForCausalLM",
    outputs=("last_logits",),
    read=lambda outputs, tokens, vocabulary: outputs["last_logits"],
    predict=lambda answer, vocabulary: Prediction(text=vocabulary.text(answer.values.argmax(-1).tolist())),
    measure="next token agreement",
    agreement=same_label,
    budget=0.9,  # among a whole vocabulary, near ties are common
    usage=Usage(
        '["Once upon a time"], max_new_tokens=40',
        "text",
        browser_arguments='"Once upon a time", { max_new_tokens: 40 }',
    ),
    heads=("ForCausalLM", "LMHeadModel"),
    divergence=_divergence,
    takes_pairs=False,
    generates=True,
)
TEXT_TO_TEXT = dataclasses.replace(
    TEXT,
    name="text2text-generation",
    auto_class="AutoModelForSeq2SeqLM",
    usage=Usage(
        '["translate English to German: Good morning."]',
        "text",
        browser_arguments='"translate English to German: Good morning."',
    ),
    heads=(),
)
SPEECH = dataclasses.replace(
    TEXT,
    name="automatic-speech-recognition",
    kind=Kind.AUDIO,
    auto_class="AutoModelForSpeechSeq2Seq",
    usage=Usage('["speech.wav"]', "text"),
    heads=(),
)
