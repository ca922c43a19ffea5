"""Reranking: score a document's relevance to a query, with a cross-encoder or a language model."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from onnxpress.answer_kinds import SCORE
from onnxpress.call import Feature
from onnxpress.errors import OnnxpressError
from onnxpress.results import Prediction
from onnxpress.runtime.answer import Answer, Metric
from onnxpress.runtime.processors.processor import Processor, Scorer, Task, Usage
from onnxpress.runtime.processors.text import PairProcessor
from onnxpress.runtime.sample import PAIRS
from onnxpress.runtime.tasks.scoring import ACTIVATIONS, labelled, mean, spearman
from onnxpress.runtime.tensors import Array


def _score(answer: Answer) -> float:
    """Return the single logit or, if there are several, the last ("relevant") minus the first."""
    return float(answer.values[-1] - (answer.values[0] if answer.values.size > 1 else 0))


def _predict(answer: Answer, processor: Processor) -> Prediction:
    logit = np.array(_score(answer) / _temperature(processor))
    return Prediction(score=float(ACTIVATIONS[activation_of(processor)](logit)))


def _temperature(processor: Processor) -> float:
    return (processor.text_settings.score_temperature if processor.text_settings else None) or 1


def activation_of(processor: Processor) -> str:
    has_temperature = processor.text_settings is not None and processor.text_settings.score_temperature is not None
    return processor.settings.activation or ("sigmoid" if has_temperature else "identity")


def logit_of(score: float, processor: Processor) -> float:
    """Invert the activation, to recover the logit from a prediction's score."""
    if (activation := activation_of(processor)) == "identity":
        return score
    share = min(max(score if activation == "sigmoid" else (score + 1) / 2, 1e-300), 1 - 1e-16)
    return math.log(share / (1 - share)) / (1 if activation == "sigmoid" else 2)


def _rank_correlation(expected: Sequence[Answer], actual: Sequence[Answer]) -> float:
    return spearman(np.array([_score(answer) for answer in expected]), np.array([_score(answer) for answer in actual]))


def _reciprocal_ranks(answers: Sequence[Answer], processor: Processor) -> Array:
    queries: dict[str | None, list[bool]] = {}
    for answer in sorted(answers, key=_score, reverse=True):
        try:
            queries.setdefault(answer.sample.text, []).append(float(answer.sample.label or 0) > 0)
        except ValueError:
            raise OnnxpressError(f"the label {answer.sample.label!r} is not a relevance such as 0 or 1") from None
    ranked = [relevant for _, relevant in sorted(queries.items(), key=str) if any(relevant) and len(relevant) > 1]
    if not ranked:
        raise OnnxpressError("no query has a relevant document among several")
    return np.array([1 / (relevant.index(True) + 1) for relevant in ranked])


TASK = Task(
    name="text-ranking",
    processor=PairProcessor,
    columns=PAIRS,
    read=lambda outputs: outputs["logits"].ravel(),
    predict=_predict,
    answer=SCORE,
    metric=Metric("rank correlation", _rank_correlation, 0.98, "a rank correlation of {value:.4f} on {samples}"),
    pruned_metric=lambda processor: processor.metric,
    scorer=Scorer("MRR", labelled, _reciprocal_ranks, mean),
    takes_any_graph=True,
    features=(Feature.LENGTHS,),
    decisions=lambda processor: {"activation": activation_of(processor), "temperature": _temperature(processor)},
    usage=Usage(
        '["Paris is in France.", "Bees make honey."], query="Where is Paris?"',
        tokenizer_arguments='[("Where is Paris?", "Paris is in France.")]',
        browser_arguments='["Where is Paris?"], { text_pair: ["Paris is in France."], padding: true, truncation: true, '
        "return_token_type_ids: true }",
    ),
)
