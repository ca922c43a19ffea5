"""OpenAI's /v1/embeddings route."""

from __future__ import annotations

import base64
import itertools
from typing import Literal

import numpy as np
from fastapi import APIRouter
from pydantic import Field
from starlette.responses import Response

from onnxpress.call import Call
from onnxpress.errors import OnnxpressError
from onnxpress.results import Prediction
from onnxpress.runtime.tasks.scoring import unit
from onnxpress.service.bodies import Body, Items, ModelName, json_bytes, json_list_response
from onnxpress.service.pool import Pool


class EmbeddingsRequest(Body):
    input: str | Items[str] | Items[int] | Items[Items[int]] = Field(description="Texts. Token ids are refused.")
    model: ModelName = None
    encoding_format: Literal["float", "base64"] | None = None
    dimensions: int | None = Field(None, ge=1, description="Keep the first so many. A unit vector stays one.")
    prompt_name: str | None = Field(None, description="One of the model's named prompts. OpenAI has no such field.")
    input_type: str | None = Field(None, description="Other providers' name for prompt_name.")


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

        def entry(item: Prediction) -> bytes:
            vector = _encoded(item, request)
            return json_bytes(
                {"object": "embedding", "index": next(indices), "embedding": vector, "truncated": item.truncated}
            )

        answered = await pool.answer(texts, Call(prompt_name=request.prompt_name or request.input_type), entry)
        usage = {"prompt_tokens": answered.tokens, "total_tokens": answered.tokens}
        return json_list_response("data", answered.parts, object="list", model=request.model or name, usage=usage)

    return router


def _encoded(prediction: Prediction, request: EmbeddingsRequest) -> object:
    vector = np.array(prediction.vector, "<f4")
    if request.dimensions is not None and request.dimensions != len(vector):
        if request.dimensions > len(vector):
            raise OnnxpressError(f"`dimensions` may be at most {len(vector):,}, the size of this model's vectors.")
        is_unit = abs(np.linalg.norm(vector) - 1) < 1e-3
        vector = unit(vector[: request.dimensions]) if is_unit else vector[: request.dimensions]
    return base64.b64encode(vector.tobytes()).decode() if request.encoding_format == "base64" else vector.tolist()
