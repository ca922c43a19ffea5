"""Text embedding: one vector for each text."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from onnxpress.answer_kinds import VECTOR
from onnxpress.call import Feature
from onnxpress.runtime.answer import Answer
from onnxpress.runtime.processors.processor import Processor, Scorer, Task, Usage
from onnxpress.runtime.processors.text import TextProcessor
from onnxpress.runtime.sample import SIMILAR_TEXTS, Sample
from onnxpress.runtime.tasks.scoring import COSINE, embed, spearman
from onnxpress.runtime.tensors import Array, Tensors
from onnxpress.runtime.vectors import unit


def _read(outputs: Tensors) -> Array:
    if "sentence_embedding" in outputs:
        return outputs["sentence_embedding"]
    mean: Array = outputs["last_hidden_state"].mean(0)
    return mean


def _both_texts(samples: Sequence[Sample]) -> list[Sample]:
    scored = [sample for sample in samples if sample.score is not None and sample.text_pair]
    return [Sample(text=text, score=sample.score) for sample in scored for text in (sample.text, sample.text_pair)]


def _similarities(answers: Sequence[Answer], processor: Processor) -> Array:
    pairs = zip(answers[::2], answers[1::2], strict=True)
    return np.array([(unit(a.values) @ unit(b.values), a.sample.score) for a, b in pairs], float)


_EXAMPLE = '["A first sentence.", "And a second."]'

TASK = Task(
    name="feature-extraction",
    processor=TextProcessor,
    columns=SIMILAR_TEXTS,
    outputs=("last_hidden_state", "sentence_embedding"),
    token_outputs=("last_hidden_state",),
    read=_read,
    predict=embed,
    answer=VECTOR,
    metric=COSINE,
    scorer=Scorer("Spearman", _both_texts, _similarities, lambda rows: spearman(rows[:, 0], rows[:, 1])),
    takes_any_graph=True,
    features=(Feature.LENGTHS, Feature.VECTORS),
    usage=Usage(
        _EXAMPLE,
        tokenizer_arguments=_EXAMPLE,
        browser_arguments=_EXAMPLE + ", { padding: true, truncation: true }",
    ),
)
