"""Serve files to this machine's own browser, with the headers that wasm needs for threads."""

from __future__ import annotations

import ipaddress
from collections.abc import Callable
from pathlib import Path, PurePosixPath

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.responses import FileResponse, PlainTextResponse, Response
from starlette.routing import Route
from starlette.types import ASGIApp, Receive, Scope, Send

from onnxpress.web.server import LOOPBACK, Server

# Maps a URL path, without its leading slash, to the content to send, or to None for a 404.
Site = Callable[[str], Path | bytes | None]

# Not `mimetypes`, which on Windows reads the registry, where .js is often text/plain.
_TYPES = {
    ".html": "text/html; charset=utf-8",
    ".css": "text/css; charset=utf-8",
    ".js": "text/javascript; charset=utf-8",
    ".mjs": "text/javascript; charset=utf-8",
    ".json": "application/json",
    ".wasm": "application/wasm",
    ".md": "text/plain; charset=utf-8",
    ".txt": "text/plain; charset=utf-8",
    ".png": "image/png",
    ".jpg": "image/jpeg",
    ".svg": "image/svg+xml",
}
_HEADERS = {
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Embedder-Policy": "require-corp",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",  # the next bundle on this port has the same file names
}
_OTHER_HOST = (
    f"Without an API key, this server answers only to the host names {LOOPBACK} and localhost. Use one of those. To "
    "reach it by another name, as behind a proxy, start it with ONNXPRESS_API_KEY set, or with --no-api-key."
)


def file_inside(folder: Path, name: str) -> Path | None:
    """Return the regular file `name` in `folder`, or None if it is missing, hidden, or a link that leads outside."""
    if any(not part or part.startswith(".") for part in name.split("/")) or set(name) & set("\\:\0"):
        return None
    try:
        path = (folder / name).resolve(strict=True)
        hidden = any(part.startswith(".") for part in path.relative_to(folder.resolve()).parts)
        return path if path.is_file() and not hidden else None
    except (OSError, ValueError, RuntimeError):  # missing, outside, or a loop of links
        return None


def site_route(site: Site) -> Route:
    def respond(request: Request) -> Response:
        name = request.path_params["name"]
        name += "index.html" if not name or name.endswith("/") else ""
        content, kind = site(name), _TYPES.get(PurePosixPath(name).suffix, "application/octet-stream")
        if content is None:
            return PlainTextResponse("Not found", 404)
        return (Response if isinstance(content, bytes) else FileResponse)(content, 200, _HEADERS, kind)  # type: ignore[arg-type]

    return Route("/{name:path}", respond, include_in_schema=False)


def serve_site(site: Site) -> Server:
    return Server(only_for_this_machine(Starlette(routes=[site_route(site)])))


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def only_for_this_machine(app: ASGIApp) -> ASGIApp:
    """Refuse requests whose Host header is not a loopback name, which guards against DNS rebinding."""

    async def guarded(scope: Scope, receive: Receive, send: Send) -> None:
        host = dict(scope["headers"]).get(b"host", b"").decode("latin-1")
        is_ours = is_loopback(host) or is_loopback(host.rpartition(":")[0])
        await (app if is_ours else PlainTextResponse(_OTHER_HOST, 403))(scope, receive, send)

    return guarded
