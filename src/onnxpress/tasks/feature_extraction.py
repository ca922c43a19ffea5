"""A vector for a text."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from tokenizers import Encoding

from onnxpress.graph.tensors import Array
from onnxpress.results import Prediction
from onnxpress.samples.sample import Kind, Sample
from onnxpress.tasks.scoring import cosine, spearman, unit
from onnxpress.tasks.task import Answer, Scorer, Task, Tensors, Usage, Vocabulary


def _read(outputs: Tensors, tokens: Encoding | None, vocabulary: Vocabulary) -> Array:
    if "sentence_embedding" in outputs:
        return outputs["sentence_embedding"]
    mean: Array = outputs["last_hidden_state"].mean(0)
    return mean


def _both_texts(samples: Sequence[Sample]) -> list[Sample]:
    scored = [sample for sample in samples if sample.score is not None and sample.text_pair]
    return [Sample(text=text, score=sample.score) for sample in scored for text in (sample.text, sample.text_pair)]


def _similarities(answers: Sequence[Answer], vocabulary: Vocabulary) -> Array:
    pairs = zip(answers[::2], answers[1::2], strict=True)
    return np.array([(unit(a.values) @ unit(b.values), a.sample.score) for a, b in pairs], float)


_EXAMPLE = '["A first sentence.", "And a second."]'

TASK = Task(
    "feature-extraction",
    Kind.TEXT,
    "AutoModel",
    outputs=("last_hidden_state", "sentence_embedding"),
    read=_read,
    predict=lambda answer, vocabulary: Prediction(vector=tuple(answer.values.tolist())),
    measure="cosine",
    agreement=cosine,
    budget=0.99,
    usage=Usage(
        _EXAMPLE,
        "vector",
        tokenizer_arguments=_EXAMPLE,
        browser_arguments=_EXAMPLE + ", { padding: true, truncation: true }",
    ),
    embeds=True,
    scorer=Scorer("Spearman", _both_texts, _similarities, lambda rows: spearman(rows[:, 0], rows[:, 1])),
    token_outputs=("last_hidden_state",),
    takes_pairs=False,
)
