"""What the routes share in reading a request and writing an answer."""

from __future__ import annotations

from typing import Annotated, TypeVar

import pydantic_core
from pydantic import BaseModel, Field
from starlette.responses import Response

Item = TypeVar("Item")
# Validation stops at the first bad item. It would otherwise keep an error for each of a million.
Items = Annotated[list[Item], Field(fail_fast=True)]
ModelName = Annotated[str | None, Field(description="Echoed and otherwise ignored: the server has one model.")]


class Body(BaseModel):
    """Fields that it does not know are ignored, since clients add their own."""


def json_response(content: object) -> Response:
    """Several times as fast as FastAPI's own encoding, which visits each number of a vector in Python."""
    return Response(pydantic_core.to_json(content, inf_nan_mode="null"), media_type="application/json")
