"""The /rerank routes, in the protocols of Cohere (`documents`) and text-embeddings-inference (`texts`)."""

from __future__ import annotations

import uuid
from collections.abc import Sequence

import numpy as np
from fastapi import APIRouter
from pydantic import Field
from starlette.responses import Response

from onnxpress.call import Call
from onnxpress.errors import OnnxpressError
from onnxpress.runtime.processors.text import TextProcessor
from onnxpress.runtime.tasks.scoring import sigmoid
from onnxpress.runtime.tasks.text_ranking import logit_of
from onnxpress.service.bodies import Items, ModelName, json_response
from onnxpress.service.pool import Pool
from onnxpress.service.truncating import TruncatingBody


class RerankRequest(TruncatingBody):
    query: str
    model: ModelName = None
    documents: Items[str | dict[str, str]] | None = Field(None, description="Cohere's name for the texts.")
    top_n: int | None = Field(None, ge=1)
    return_documents: bool | None = None
    rank_fields: Items[str] | None = Field(None, description="The fields to read, of documents that are objects.")
    max_tokens_per_doc: int | None = Field(None, ge=1)
    texts: Items[str] | None = Field(None, description="text-embeddings-inference's name for them.")
    raw_scores: bool | None = Field(None, description="Logits, in place of scores from 0 to 1.")
    return_text: bool | None = None


def routes(pool: Pool, name: str) -> APIRouter:
    router, processor = APIRouter(), pool.processor
    assert isinstance(processor, TextProcessor)

    async def rerank(request: RerankRequest) -> Response:
        """Rank the texts by relevance to the query, the most relevant first. Scores run from 0 to 1."""
        if (request.texts is None) == (request.documents is None):
            raise OnnxpressError("Give either `documents` or `texts`.")
        request.refuse_other_direction(pool)
        texts = request.texts or [_text(item, request.rank_fields or ["text"]) for item in request.documents or ()]
        pairs = _Pairs(request.query, texts, request.max_tokens_per_doc, processor)
        answered = await pool.answer(pairs, Call(prompt_name=request.prompt_name), lambda item: item.score or 0)
        request.refuse_unwanted_cuts(answered)
        logits = [logit_of(score, processor) for score in answered.parts]
        order = sorted(range(len(texts)), key=lambda index: -logits[index])[: request.top_n]
        scores = logits if request.raw_scores else sigmoid(np.array(logits)).tolist()
        quotes = request.return_text or request.return_documents
        if request.texts is not None:
            quoted = [{"text": text} if quotes else {} for text in texts]
            ranked = [{"index": index, "score": scores[index], **quoted[index]} for index in order]
            return json_response(ranked, answered.headers)
        results: list[dict[str, object]] = [{"index": index, "relevance_score": scores[index]} for index in order]
        if quotes and request.documents:
            for index, result in zip(order, results, strict=True):
                document = request.documents[index]
                result["document"] = {"text": texts[index]} | (document if isinstance(document, dict) else {})
        return json_response({"id": str(uuid.uuid4()), "results": results, "meta": {}}, answered.headers)

    for path in ("/rerank", "/v1/rerank", "/v2/rerank"):
        router.post(path)(rerank)
    return router


def _text(document: str | dict[str, str], fields: Sequence[str]) -> str:
    if isinstance(document, str):
        return document
    if missing := [field for field in fields if field not in document]:
        raise OnnxpressError(
            f"A document lacks the field {missing[0][:40]!r}. Add it, or name others in `rank_fields`."
        )
    return "\n".join(document[field] for field in dict.fromkeys(fields))


class _Pairs(Sequence[object]):
    """Lazy (query, document) pairs. The model's thread truncates each one, so the event loop never tokenizes."""

    def __init__(self, query: str, texts: Sequence[str], most_tokens: int | None, processor: TextProcessor) -> None:
        self._query, self._texts, self._most_tokens, self._tokenizer = query, texts, most_tokens, processor.tokenizer

    def __len__(self) -> int:
        return len(self._texts)

    def __getitem__(self, index: int) -> tuple[str, str]:  # type: ignore[override]
        text = self._texts[index]
        return self._query, text if self._most_tokens is None else self._tokenizer.start_of(text, self._most_tokens)
