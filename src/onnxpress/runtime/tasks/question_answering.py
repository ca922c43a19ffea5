"""Extractive question answering: find the span of a context that answers a question."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np
from tokenizers import Encoding

from onnxpress.answer_kinds import SPANS
from onnxpress.results import Prediction, Span
from onnxpress.runtime.answer import Answer, Metric
from onnxpress.runtime.processors.processor import Task, Usage
from onnxpress.runtime.processors.text import PairProcessor
from onnxpress.runtime.processors.truncation import Windows
from onnxpress.runtime.processors.windows import WindowedProcessor
from onnxpress.runtime.sample import PAIRS
from onnxpress.runtime.tasks.scoring import softmax
from onnxpress.runtime.tensors import Array

_LONGEST_ANSWER = 30  # tokens


class QuestionProcessor(WindowedProcessor, PairProcessor):
    def join(self, answers: Iterator[Answer], windows: Windows) -> Prediction:
        """A token takes its logits from the window in which it is farthest from an edge, as in BERT's run_squad.py."""
        places = _context(windows.whole)
        values, margins = np.zeros((len(windows.whole), 2), np.float32), np.full(len(places), -1)
        values[0] = np.inf
        for number, answer in enumerate(answers):
            values[0] = min(values[0], answer.values[0], key=sum)  # one window that finds an answer is enough
            own = answer.values[_context(windows.rows[number])]
            within = np.arange(len(own))
            among, margin = number * windows.step + within, np.minimum(within, within[::-1])
            better = margin > margins[among]
            values[places[among[better]]], margins[among[better]] = own[better], margin[better]
        return self.task.predict(Answer(values, answer.sample, windows.whole), self)


def _context(tokens: Encoding) -> Array:
    return np.flatnonzero([part == 1 for part in tokens.sequence_ids])


def _best_spans(answer: Answer) -> tuple[Span, ...]:
    assert answer.tokens is not None
    if not (context := _context(answer.tokens).tolist()):
        return ()
    # A model says "no answer" by pointing at the first token, so that token takes its share of the softmax.
    starts, ends = softmax(answer.values[[0, *context]].T)[:, 1:]
    first, last, score = best_span(starts, ends)
    start, end = answer.tokens.offsets[context[first]][0], answer.tokens.offsets[context[last]][1]
    return (Span((answer.sample.text_pair or "")[start:end], start, end, score),)


def best_span(starts: Array, ends: Array, longest: int = _LONGEST_ANSWER) -> tuple[int, int, float]:
    """Return (first token, last token, score) of the likeliest span, from each token's start and end probability."""
    scores = starts[:, None] * np.lib.stride_tricks.sliding_window_view(np.pad(ends, (0, longest - 1)), longest)
    first, more = map(int, np.unravel_index(scores.argmax(), scores.shape))
    return first, first + more, float(scores[first, more])


def _same_answer(expected: Sequence[Answer], actual: Sequence[Answer]) -> float:
    texts = [[[span.text for span in _best_spans(answer)] for answer in answers] for answers in (expected, actual)]
    return float(np.mean([a == b for a, b in zip(*texts, strict=True)]))


TASK = Task(
    name="question-answering",
    processor=QuestionProcessor,
    columns=PAIRS,
    outputs=("start_logits", "end_logits"),
    token_outputs=("start_logits", "end_logits"),
    read=lambda outputs: np.stack([outputs["start_logits"], outputs["end_logits"]], axis=1),
    predict=lambda answer, processor: Prediction(spans=_best_spans(answer)),
    answer=SPANS,
    # Where a context holds no answer, the best span is nearly a tie.
    metric=Metric(
        "answer agreement", _same_answer, 0.95, "the same answer on {count} of {samples}", counts_samples=True
    ),
    takes_any_graph=True,
    decisions=lambda processor: processor.decisions() | {"longest_answer": _LONGEST_ANSWER},
    usage=Usage(
        '["Ada Lovelace was born in London."], query="Where was she born?"',
        tokenizer_arguments='[("Where was she born?", "Ada Lovelace was born in London.")]',
        browser_arguments='"Where was she born?", "Ada Lovelace was born in London."',
    ),
)
