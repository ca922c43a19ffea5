"""The part of a context that answers a question."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxpress.results import Prediction, Span
from onnxpress.samples.sample import Kind
from onnxpress.tasks.scoring import softmax
from onnxpress.tasks.task import Answer, Task, Usage

_LONGEST_ANSWER = 30  # tokens


def _best_spans(answer: Answer) -> tuple[Span, ...]:
    assert answer.tokens is not None
    context = [index for index, part in enumerate(answer.tokens.sequence_ids) if part == 1]
    if not context:
        return ()
    starts, ends = softmax(answer.values[context].T)
    scores = np.tril(np.triu(np.outer(starts, ends)), _LONGEST_ANSWER - 1)
    first, last = np.unravel_index(scores.argmax(), scores.shape)
    start, end = answer.tokens.offsets[context[first]][0], answer.tokens.offsets[context[last]][1]
    return (Span((answer.sample.text_pair or "")[start:end], start, end, float(scores[first, last])),)


def _same_answer(expected: Sequence[Answer], actual: Sequence[Answer]) -> float:
    texts = [[[span.text for span in _best_spans(answer)] for answer in answers] for answers in (expected, actual)]
    return float(np.mean([a == b for a, b in zip(*texts, strict=True)]))


TASK = Task(
    "question-answering",
    Kind.PAIR,
    "AutoModelForQuestionAnswering",
    outputs=("start_logits", "end_logits"),
    read=lambda outputs, tokens, vocabulary: np.stack([outputs["start_logits"], outputs["end_logits"]], axis=1),
    predict=lambda answer, vocabulary: Prediction(spans=_best_spans(answer)),
    measure="answer agreement",
    agreement=_same_answer,
    budget=0.95,  # where a context holds no answer, the best span is nearly a tie
    usage=Usage(
        '["Ada Lovelace was born in London."], query="Where was she born?"',
        "spans",
        tokenizer_arguments='[("Where was she born?", "Ada Lovelace was born in London.")]',
        browser_arguments='"Where was she born?", "Ada Lovelace was born in London."',
    ),
    heads=("ForQuestionAnswering",),
    counts_samples=True,
    token_outputs=("start_logits", "end_logits"),
)
