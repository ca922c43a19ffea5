"""Request validation and JSON responses that the routes share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Annotated, Any, ClassVar, TypeVar

import pydantic_core
from pydantic import BaseModel, ConfigDict, Field, model_validator
from starlette.responses import Response

from onnxpress.json_files import strict_json

Item = TypeVar("Item")
# Validation stops at the first bad item. It would otherwise keep an error for each of a million.
Items = Annotated[list[Item], Field(fail_fast=True)]
ModelName = Annotated[str | None, Field(description="Echoed and otherwise ignored: the server has one model.")]


class Body(BaseModel):
    """A request body. An unknown field may be meant to change the answer, so it is refused unless it is null."""

    model_config = ConfigDict(extra="forbid")
    ignored: ClassVar[tuple[str, ...]] = ("user", "metadata", "priority")  # fields that change no answer

    @model_validator(mode="before")
    @classmethod
    def _without_idle_fields(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        known = {field.alias or name for name, field in cls.model_fields.items()}
        unknown = [name for name in given if name not in known and name not in cls.ignored and given[name] is not None]
        return {name: given[name] for name in (*known, *unknown[:3]) if name in given}


def json_bytes(content: object) -> bytes:
    """Serialize to JSON, several times as fast as FastAPI, which visits each number of a vector in Python."""
    try:
        return pydantic_core.to_json(content, inf_nan_mode="null")
    except pydantic_core.PydanticSerializationError:  # UTF-8 cannot hold half an emoji, but a JSON escape can
        return strict_json(content).encode()


def json_response(content: object, headers: Mapping[str, str] | None = None) -> Response:
    return Response(json_bytes(content), headers=headers, media_type="application/json")


def json_list_response(name: str, items: Sequence[bytes], **others: object) -> Response:
    """Respond with a JSON object whose field `name` is a list of items that are already serialized."""
    parts = [json_bytes({**others, name: []})[:-2], *(part for item in items for part in (item, b","))]
    return Response(b"".join([*(parts[:-1] if items else parts), b"]}"]), media_type="application/json")
