"""Put a bundle's routes together into one ASGI app."""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable

from fastapi import APIRouter, Depends, FastAPI, Request
from fastapi.exceptions import RequestValidationError
from fastapi.security import HTTPBearer
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.exceptions import HTTPException
from starlette.responses import Response

from onnxpress.call import OPTIONS, Call
from onnxpress.errors import OnnxpressError
from onnxpress.runtime.model import Opened
from onnxpress.runtime.processors.processor import Processor
from onnxpress.service import chat, embeddings, predicting, reranking, transcriptions
from onnxpress.service.docs import add_docs
from onnxpress.service.gate import Gate
from onnxpress.service.limits import Limits
from onnxpress.service.metrics import Metrics
from onnxpress.service.pool import Pool
from onnxpress.service.refusals import RefusalError, refusal
from onnxpress.service.turns import Pauses
from onnxpress.web.site import Site, site_route

_PROTOCOLS: dict[str, Callable[[Pool, str], APIRouter]] = {
    "feature-extraction": embeddings.routes,
    "sparse-embedding": embeddings.sparse_routes,
    "text-ranking": reranking.routes,
    "automatic-speech-recognition": transcriptions.routes,
    "text-generation": chat.routes,
}
_FAULTS_SHOWN = 3
_REWORDED = {"extra_forbidden": "this field is not supported, and might have changed the answer. Leave it out"}


def make_app(
    model: Opened, defaults: Call, pauses: Pauses, site: Site | None, limits: Limits, api_key: str | None, version: str
) -> FastAPI:
    """Build the app. `model` must be opened with `wrap=pauses.around`. `site` is a web bundle's demo page."""
    metrics, task = Metrics(), model.processor.task.name
    pool, name = Pool(model.processor, model.run, defaults, pauses, limits, metrics), model.bundle.manifest.source
    app = FastAPI(
        title=f"onnxpress: {task}",
        version=version,
        docs_url=None,
        redoc_url=None,
        telemetry={"tracing": False, "metrics": False, "logs": False, "auto_configure": False},
    )
    routers = [routes(pool, name) for routes in filter(None, (_PROTOCOLS.get(task), predicting.routes))]
    answering = [getattr(route, "path", "") for router in routers for route in router.routes]
    for router in (*routers, _facts(model, answering, limits, metrics, version)):
        app.include_router(router, dependencies=[Depends(HTTPBearer(auto_error=False))] if api_key else None)
        metrics.routes |= {getattr(route, "path", "") for route in router.routes}
    add_docs(app, model)
    if site is not None:
        app.router.routes.append(site_route(site))

    async def refuse(request: Request, error: Exception) -> Response:
        status, message = _explained(error)
        message = _with_field_names(message, request.scope["path"])
        if status in (404, 405):
            message += f". This {task} model answers POST {', '.join(answering)}."
        return refusal(request.scope["path"], status, message)

    for kind in (OnnxpressError, RefusalError, RequestValidationError, HTTPException):
        app.add_exception_handler(kind, refuse)
    app.add_middleware(Gate, limits=limits, api_key=api_key, metrics=metrics)
    return app


def _facts(model: Opened, routes: list[str], limits: Limits, metrics: Metrics, version: str) -> APIRouter:
    router, manifest = APIRouter(), model.bundle.manifest

    @router.get("/health")
    async def health() -> dict[str, str]:
        """The model is loaded before the server listens, so any answer means that it is ready."""
        return {"status": "ok"}

    @router.get("/info")
    async def info() -> dict[str, object]:
        entry = manifest.models[model.precision]
        return {
            "model_id": manifest.source,
            "revision": manifest.revision,
            "task": manifest.task,
            "target": manifest.target,
            "precision": model.precision,
            "engine": model.engine.name,
            "engine_reason": model.engine.reason,
            "passed": entry.passed,
            "pruned": entry.pruned,
            **_inputs(model.processor),
            "routes": routes,
            "limits": dataclasses.asdict(limits),
            "version": version,
        }

    @router.get("/v1/models")
    async def models() -> dict[str, object]:
        """Chat front ends ask for this before anything else."""
        return {"object": "list", "data": [{"id": manifest.source, "object": "model", "created": 0, "owned_by": ""}]}

    @router.get("/metrics", response_class=Response)
    async def prometheus() -> Response:
        return Response(generate_latest(metrics.registry), media_type=CONTENT_TYPE_LATEST)

    return router


def _inputs(processor: Processor) -> dict[str, object]:
    text = processor.text_settings
    lengths = {"max_input_length": text.max_length, "prompts": list(text.prompts)} if text else {}
    options = [name for name, option in OPTIONS.items() if option.feature in processor.all_features]
    return {**lengths, "labels": processor.labels, "options": options}


def _with_field_names(message: str, path: str) -> str:
    """Replace the CLI flags in an error message with the JSON field names that an HTTP client knows."""

    def as_field(flag: re.Match[str]) -> str:
        name = flag[1].replace("-", "_")
        if name not in OPTIONS:
            return flag[0]
        return f"`{'max_tokens' if name == 'max_new_tokens' and path.endswith('/completions') else name}`"

    return re.sub(r"--([a-z-]+)", as_field, message)


def _explained(error: Exception) -> tuple[int, str]:
    if isinstance(error, RequestValidationError):  # FastAPI's default message would echo the input
        faults = (
            f"{'.'.join(map(str, fault['loc']))[:100]}: {_REWORDED.get(fault['type'], fault['msg'])}"
            for fault in error.errors()[:_FAULTS_SHOWN]
        )
        return 400, "; ".join(faults) + "."
    if isinstance(error, HTTPException):
        return error.status_code, error.detail
    return error.status if isinstance(error, RefusalError) else 400, str(error)
