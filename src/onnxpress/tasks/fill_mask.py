"""The likeliest words for a masked one."""

from __future__ import annotations

import numpy as np
from tokenizers import Encoding

from onnxpress.graph.tensors import Array
from onnxpress.results import Label, Prediction
from onnxpress.samples.sample import Kind
from onnxpress.tasks.scoring import same_label, softmax
from onnxpress.tasks.task import Answer, Task, Tensors, Usage, Vocabulary

_TOP_WORDS = 5


def _read(outputs: Tensors, tokens: Encoding | None, vocabulary: Vocabulary) -> Array:
    assert tokens is not None
    logits: Array = outputs["logits"][tokens.ids.index(vocabulary.mask_id)]
    return logits


def _predict(answer: Answer, vocabulary: Vocabulary) -> Prediction:
    scores = softmax(answer.values)
    best = np.argsort(-scores, kind="stable")[:_TOP_WORDS]
    return Prediction(labels=tuple(Label(vocabulary.word(int(index)), float(scores[index])) for index in best))


_EXAMPLE = '["Paris is the [MASK] of France."]'

TASK = Task(
    "fill-mask",
    Kind.TEXT,
    "AutoModelForMaskedLM",
    outputs=("logits",),
    read=_read,
    predict=_predict,
    measure="top word agreement",
    agreement=same_label,
    budget=0.95,  # among a whole vocabulary, near ties are common
    usage=Usage(_EXAMPLE, "labels[0]", tokenizer_arguments=_EXAMPLE, browser_arguments=_EXAMPLE),
    heads=("ForMaskedLM",),
    counts_samples=True,
    token_outputs=("logits",),
    takes_pairs=False,
    needs_mask_token=True,
)
