"""HTTP error responses, each in the format of its route's protocol."""

from __future__ import annotations

import json

from starlette.responses import Response

_OPENAI_TYPES = {401: "authentication_error", 429: "rate_limit_error"}
_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}


class RefusalError(Exception):
    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def refusal(path: str, status: int, message: str) -> Response:
    content: dict[str, object]
    if path.endswith(("/rerank", "/embed", "/embed_sparse")):
        # Cohere's clients read "message", and text-embeddings-inference's read "error" and "error_type".
        content = {"message": message, "error": message, "error_type": "Overloaded" if status == 429 else "Validation"}
    else:
        kind = _OPENAI_TYPES.get(status, "invalid_request_error")
        content = {"error": {"message": message, "type": kind, "param": None, "code": None}}
    return Response(json.dumps(content), status, _HEADERS.get(status), "application/json")
