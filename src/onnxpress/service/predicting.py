"""The /predict route, for any task. Images and recordings come as base64, and never as a path or a URL."""

from __future__ import annotations

import asyncio
import base64
from typing import Any

import numpy as np
from fastapi import APIRouter
from pydantic import BaseModel, ConfigDict, Field, create_model
from starlette.responses import Response

from onnxpress.call import DEFAULTS, OPTIONS, TYPES, Call
from onnxpress.errors import OnnxpressError
from onnxpress.results import Prediction
from onnxpress.runtime.sample import Kind
from onnxpress.service.bodies import Items, json_bytes, json_list_response
from onnxpress.service.pool import Pool


class _Inputs(BaseModel):
    model_config = ConfigDict(extra="forbid")  # a misspelt option would otherwise be ignored
    inputs: str | dict[str, Any] | Items[str | dict[str, Any] | Items[str] | Items[dict[str, str]]] = Field(
        description="One input or a list: a text, a pair of texts, a conversation, a file as base64, or named arrays."
    )


_FIELDS: dict[str, Any] = {
    name: (TYPES[name], Field(DEFAULTS[name], description=option.help))
    for name, option in OPTIONS.items()
    if option.is_served
}
PredictRequest: Any = create_model("PredictRequest", __base__=_Inputs, **_FIELDS)


class PredictResponse(BaseModel):
    predictions: list[Prediction]


def routes(pool: Pool, name: str) -> APIRouter:
    router, kind = APIRouter(), pool.processor.task.kind

    @router.post("/predict", response_model=PredictResponse)
    async def predict(request: PredictRequest) -> Response:
        """Return one prediction for each input, in order."""
        call, inputs = Call(**request.model_dump(exclude={"inputs"})), request.inputs
        is_one = not isinstance(inputs, list) or pool.processor.is_one_input(inputs, call)
        given = [inputs] if is_one else inputs
        pool.limits.refuse_many_inputs(len(given))
        is_text = kind.is_text
        items = list(given) if is_text else await asyncio.to_thread(lambda: [_decoded(item, kind) for item in given])
        return json_list_response("predictions", (await pool.answer(items, call, json_bytes)).parts)

    return router


def _decoded(given: object, kind: Kind) -> object:
    """Decode an input to bytes or arrays. It never returns a string, which the processor would open as a path."""
    if kind is Kind.FEED:
        if not isinstance(given, dict):
            raise OnnxpressError("This model takes an object with a nested list for each of its inputs.")
        return {name: _array(name, values) for name, values in given.items()}
    try:
        if isinstance(given, str):
            encoded = given.partition(",")[2] if given.startswith("data:") else given
            return base64.b64decode(encoded.encode().translate(None, b" \t\r\n"), validate=True)
    except ValueError:
        pass
    raise OnnxpressError("This model takes each file's content as base64. The server reads no path and no address.")


def _array(name: str, values: object) -> object:
    try:
        array = np.array(values, object)  # as strings, each would take as much memory as the longest
        kinds = set(map(type, array.flat))
        if kinds <= {str} or kinds <= {bool, int, float}:
            return array if kinds == {str} else np.array(array.tolist())
    except (ValueError, TypeError, OverflowError, RuntimeError):
        pass
    raise OnnxpressError(f"{name[:40]!r} is not an array: give nested lists of numbers, of equal lengths.")
