"""Embeddings, as OpenAI (/v1/embeddings) and text-embeddings-inference (/embed and /embed_sparse) serve them."""

from __future__ import annotations

import base64
import itertools
from collections.abc import Callable
from typing import Literal

import numpy as np
from fastapi import APIRouter
from pydantic import Field
from starlette.responses import Response

from onnxpress.call import Call
from onnxpress.errors import OnnxpressError
from onnxpress.results import Prediction
from onnxpress.runtime.vectors import is_unit
from onnxpress.service.bodies import Body, Items, ModelName, json_bytes, json_list_response
from onnxpress.service.pool import Pool
from onnxpress.service.truncating import TruncatingBody


class EmbeddingsRequest(Body):
    input: str | Items[str] | Items[int] | Items[Items[int]] = Field(description="Texts. Token ids are refused.")
    model: ModelName = None
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = Field(None, ge=1, description="Keep the first so many. A unit vector stays one.")
    prompt_name: str | None = Field(None, description="One of the model's named prompts. OpenAI has no such field.")
    input_type: str | None = Field(None, description="Other providers' name for prompt_name.")


class SparseRequest(TruncatingBody):
    inputs: str | Items[str] = Field(description="Texts. Token ids are refused.")


class EmbedRequest(SparseRequest):
    normalize: bool | None = Field(None, description="Scale each vector to length 1. By default that is done.")
    dimensions: int | None = Field(None, ge=1, description="Keep the first so many numbers, before normalizing.")


def routes(pool: Pool, name: str) -> APIRouter:
    router = APIRouter()

    @router.post("/v1/embeddings")
    async def embeddings(request: EmbeddingsRequest) -> Response:
        """Return an embedding for each text. `truncated` marks a text that was too long to be read in full."""
        texts = [request.input] if isinstance(request.input, str) else request.input
        if not texts or not isinstance(texts[0], str):
            raise OnnxpressError(
                "`input` must hold texts, since token ids would be another tokenizer's. In LangChain, set "
                "check_embedding_ctx_length=False."
            )
        if request.input_type and request.prompt_name not in (None, request.input_type):
            raise OnnxpressError("`input_type` and `prompt_name` name two prompts. Keep one of them.")
        settings, indices = pool.processor.text_settings, itertools.count()
        if request.input_type and settings and request.input_type not in settings.prompts:
            known = ", ".join(settings.prompts) or "it has none"
            raise OnnxpressError(f"`input_type` must be one of this model's prompts ({known}), or be left out.")

        call = Call(prompt_name=request.prompt_name or request.input_type, dimensions=request.dimensions)

        def entry(item: Prediction) -> bytes:
            is_packed = request.encoding_format == "base64"
            vector = base64.b64encode(np.array(item.vector, "<f4").tobytes()).decode() if is_packed else item.vector
            marks = {"truncated": item.truncated} | ({"other_alphabet": True} if item.other_alphabet else {})
            return json_bytes({"object": "embedding", "index": next(indices), "embedding": vector, **marks})

        answered = await pool.answer(texts, call, entry)
        usage = {"prompt_tokens": answered.tokens, "total_tokens": answered.tokens}
        return json_list_response("data", answered.parts, object="list", model=request.model or name, usage=usage)

    @router.post("/embed")
    async def embed(request: EmbedRequest) -> Response:
        """A vector for each text."""
        normalize = pool.defaults.normalize is not False if request.normalize is None else request.normalize
        if request.normalize is False and await _normalizes_by_itself(pool):
            raise OnnxpressError("This model's graph normalizes its vectors. Leave out `normalize`, or set it to true.")
        call = Call(prompt_name=request.prompt_name, dimensions=request.dimensions, normalize=normalize)
        return await _listed(pool, request, call, lambda item: item.vector)

    return router


def sparse_routes(pool: Pool, name: str) -> APIRouter:
    router = APIRouter()

    @router.post("/embed_sparse")
    async def embed_sparse(request: SparseRequest) -> Response:
        """For each text, the token ids whose weights are not zero, with those weights."""

        def entries(item: Prediction) -> object:
            return [{"index": index, "value": value} for index, value in (item.sparse or {}).items()]

        return await _listed(pool, request, Call(prompt_name=request.prompt_name), entries)

    return router


async def _listed(pool: Pool, request: SparseRequest, call: Call, part: Callable[[Prediction], object]) -> Response:
    request.refuse_other_direction(pool)
    if not (texts := [request.inputs] if isinstance(request.inputs, str) else request.inputs):
        raise OnnxpressError("`inputs` is empty. Give at least one text.")
    answered = await pool.answer(texts, call, lambda item: json_bytes(part(item)))
    request.refuse_unwanted_cuts(answered)
    return Response(b"[%b]" % b",".join(answered.parts), headers=answered.headers, media_type="application/json")


async def _normalizes_by_itself(pool: Pool) -> bool:
    """Whether the graph normalizes its vectors. Unlike text-embeddings-inference, we cannot skip that step."""
    probe = await pool.answer(["a"], Call(normalize=False), lambda item: np.array(item.vector), with_defaults=False)
    return is_unit(probe.parts[0])
