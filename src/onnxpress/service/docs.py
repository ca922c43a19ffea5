"""The page at /docs, which lists the routes and sends their examples. It needs nothing from any other server."""

from __future__ import annotations

import base64
import functools
import hashlib
import importlib.resources
import re
from typing import Any

from fastapi import FastAPI
from starlette.responses import HTMLResponse

from onnxpress.runtime.model import Opened
from onnxpress.service.examples import PROTOCOL_EXAMPLES, predict_example


def add_docs(app: FastAPI, model: Opened) -> None:
    page = importlib.resources.files(__package__).joinpath("docs.html").read_text(encoding="utf-8")
    hashes = {
        tag: hashlib.sha256(text.encode()).digest()
        for tag, text in re.findall(r"<(script|style)[^>]*>(.*?)</\1>", page, re.DOTALL)
    }
    allowed = "".join(f"; {tag}-src 'sha256-{base64.b64encode(digest).decode()}'" for tag, digest in hashes.items())
    headers = {"Content-Security-Policy": f"default-src 'none'; connect-src 'self'{allowed}"}

    @app.get("/docs", include_in_schema=False)
    async def docs() -> HTMLResponse:
        return HTMLResponse(page, headers=headers)

    describe = app.openapi

    @functools.cache
    def with_examples() -> dict[str, Any]:
        description = describe()
        for path, example in {**PROTOCOL_EXAMPLES, "/predict": predict_example(model)}.items():
            if path in description["paths"]:
                description["paths"][path]["post"]["requestBody"]["content"]["application/json"]["example"] = example
        return description

    app.openapi = with_examples  # type: ignore[method-assign]
