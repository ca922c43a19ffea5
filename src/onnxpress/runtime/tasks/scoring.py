"""Activations, metrics and label handling that several tasks share."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from onnxpress.errors import OnnxpressError
from onnxpress.results import Label, Prediction
from onnxpress.runtime.answer import Answer, Metric
from onnxpress.runtime.processors.processor import Processor, Scorer
from onnxpress.runtime.sample import Sample
from onnxpress.runtime.tensors import Array
from onnxpress.runtime.vectors import unit

TOP_LABELS = 20
SAME_LABEL = "the same label on {count} of {samples}"


def softmax(logits: Array) -> Array:
    powers = np.exp(logits - logits.max(-1, keepdims=True))
    shares: Array = powers / powers.sum(-1, keepdims=True)
    return shares


def sigmoid(logits: Array) -> Array:
    shares: Array = np.exp(-np.logaddexp(0, -logits))  # exact in the tails, where most of a ranker's scores lie
    return shares


ACTIVATIONS: dict[str, Callable[[Array], Array]] = {
    "identity": np.asarray,
    "sigmoid": sigmoid,
    "softmax": softmax,
    "tanh": np.tanh,
}


def ranks(values: Array) -> Array:
    """Rank the values from 1 upwards. Ties share their mean rank."""
    _, group, counts = np.unique(values, return_inverse=True, return_counts=True)
    result: Array = (np.cumsum(counts) - (counts - 1) / 2)[group]
    return result


def spearman(left: Array, right: Array) -> float:
    a, b = (ranks(values) - (len(values) + 1) / 2 for values in (left, right))
    if not a.any() or not b.any():
        return float(np.array_equal(a, b))
    return float(unit(a) @ unit(b))


def same_label(expected: Sequence[Answer], actual: Sequence[Answer]) -> float:
    """Return the share of equal predicted labels, counted per sample, or per token for token-level outputs."""
    same = [
        np.atleast_1d(
            ((a.values > 0) == (b.values > 0)).all() if a.independent else a.values.argmax(-1) == b.values.argmax(-1)
        )
        for a, b in zip(expected, actual, strict=True)
    ]
    return sum(int(flags.sum()) for flags in same) / max(sum(flags.size for flags in same), 1)


def cosine(expected: Sequence[Answer], actual: Sequence[Answer]) -> float:
    pairs = [(a.values.ravel(), b.values.ravel()) for a, b in zip(expected, actual, strict=True)]
    return sum(1.0 if np.array_equal(a, b) else float(unit(a) @ unit(b)) for a, b in pairs) / len(pairs)


def class_decisions(processor: Processor) -> dict[str, object]:
    is_independent = processor.is_multi_label or len(processor.labels) == 1
    return {"activation": _activation(processor.settings.activation, is_independent)}


def _activation(stated: str | None, is_independent: bool) -> str:
    return stated or ("sigmoid" if is_independent else "softmax")


def embed(answer: Answer, processor: Processor) -> Prediction:
    return Prediction(vector=tuple(answer.values.tolist()))


def ranked_labels(answer: Answer, names: Sequence[str], activation: str | None = None) -> tuple[Label, ...]:
    scores = ACTIVATIONS[_activation(activation, answer.independent)](answer.values)
    best = np.argsort(-scores, kind="stable")[: None if activation == "identity" else TOP_LABELS]
    return tuple(Label(label_name(index, names), float(scores[index])) for index in best)


def label_name(index: int, names: Sequence[str]) -> str:
    return names[index] if index < len(names) else f"LABEL_{index}"


def label_index(label: str, processor: Processor) -> int:
    """Return the index of a class given by its case-insensitive name, or else by its number."""
    names = [name.casefold() for name in processor.labels]
    if label.casefold() in names:
        return names.index(label.casefold())
    if label.isdecimal() and int(label) < len(names):
        return int(label)
    known = ", ".join(processor.labels[:12]) + (", ..." if len(names) > 12 else "")
    raise OnnxpressError(f"the label {label!r} is none of the model's classes ({known}) or their numbers")


def labelled(samples: Sequence[Sample]) -> list[Sample]:
    return [sample for sample in samples if sample.label is not None]


def _hits(answers: Sequence[Answer], processor: Processor) -> Array:
    if processor.is_regression:
        raise OnnxpressError("the model predicts values, and only classes can be scored")
    if any(answer.independent for answer in answers):
        raise OnnxpressError("the model says yes or no to each label, and the data has one label a row")
    return np.array([a.values.argmax() == label_index(a.sample.label or "", processor) for a in answers], float)


def mean(rows: Array) -> float:
    return float(rows.mean())


COSINE = Metric("cosine", cosine, 0.99, "a mean cosine of {value:.4f} on {samples}")
ACCURACY = Scorer("accuracy", labelled, _hits, mean)
