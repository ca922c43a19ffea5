"""Embed queries and documents, each with its own prompt, and score them as the model's library does."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from onnxpress.answer_kinds import SPARSE, VECTORS
from onnxpress.call import Call
from onnxpress.runtime.processors.processor import Processor
from onnxpress.runtime.tensors import Array, Runner
from onnxpress.runtime.vectors import unit

# The names under which sentence-transformers looks for each side's prompt.
QUERY_PROMPTS, DOCUMENT_PROMPTS = ("query",), ("document", "passage", "corpus")
_AT_ONCE, _QUERIES_AT_ONCE = 256, 128
Embedding = Any  # a vector, a matrix with a row for each token, or a sparse vector's ids and weights


def embedded(processor: Processor, run: Runner, texts: Sequence[str], prompt_names: Sequence[str]) -> list[Embedding]:
    prompts = processor.text_settings.prompts if processor.text_settings else {}
    # sentence-transformers saves an empty "document" prompt even beside a "passage" that has a text.
    known = sorted((name for name in prompt_names if name in prompts), key=lambda name: not prompts[name])
    call, found = Call(prompt_name=known[0] if known else None), list[Embedding]()
    for start in range(0, len(texts), _AT_ONCE):
        samples = [processor.sample(text, call) for text in texts[start : start + _AT_ONCE]]
        for answer in processor.answers(run, samples):
            weights = processor.task.predict(answer, processor).sparse if processor.task.answer is SPARSE else None
            found.append(answer.values if weights is None else _sparse(weights, len(answer.values)))
    return found


def width(embedding: Embedding) -> int:
    return int(embedding[2] if isinstance(embedding, tuple) else embedding.shape[-1])


def similarities(processor: Processor, queries: Sequence[Embedding], documents: Sequence[Embedding]) -> Iterator[Array]:
    """Yield each query's scores of all the documents, the highest for the best match."""
    for start in range(0, len(queries), _QUERIES_AT_ONCE):
        yield from _scores(processor, queries[start : start + _QUERIES_AT_ONCE], documents)


def _scores(processor: Processor, queries: Sequence[Embedding], documents: Sequence[Embedding]) -> Array:
    if processor.task.answer is SPARSE:
        dense = np.zeros((len(queries), width(queries[0])), np.float32)
        for row, (ids, weights, _) in zip(dense, queries, strict=True):
            row[ids] = weights
        return np.stack([dense[:, ids] @ weights for ids, weights, _ in documents], 1)
    if processor.task.answer is VECTORS:  # MaxSim: each of a query's tokens takes the document's nearest
        tokens, owners = np.concatenate(queries), np.repeat(range(len(queries)), list(map(len, queries)))
        nearest = ((tokens @ document.T).max(1, initial=-1) for document in documents)
        return np.stack([np.bincount(owners, scores, len(queries)) for scores in nearest], 1)
    name = processor.settings.similarity or "cosine"
    left, right = (unit(np.array(side)) if name == "cosine" else np.array(side) for side in (queries, documents))
    if name in ("euclidean", "manhattan"):
        return -np.stack([np.linalg.norm(right - query, 2 if name == "euclidean" else 1, axis=1) for query in left])
    scores: Array = left @ right.T
    return scores


def _sparse(weights: dict[int, float], size: int) -> Embedding:
    return np.array(list(weights), np.int64), np.array(list(weights.values()), np.float32), size
