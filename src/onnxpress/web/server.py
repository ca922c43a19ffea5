"""A file server for this machine's own browser, with the headers that wasm needs for threads."""

from __future__ import annotations

import contextlib
import io
import os
import shutil
import socketserver
import threading
import urllib.parse
from collections.abc import Callable
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from pathlib import Path, PurePosixPath
from typing import Any, BinaryIO, Self

from onnxpress.errors import OnnxpressError

LOOPBACK = "127.0.0.1"
# From a path without its first slash to what is sent for it; None if there is nothing.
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


def file_inside(folder: Path, name: str) -> Path | None:
    """The ordinary file at `name`, unless it is hidden or a link leads it out of `folder`."""
    if any(not part or part.startswith(".") for part in name.split("/")) or set(name) & set("\\:\0"):
        return None
    try:
        path = (folder / name).resolve(strict=True)
        hidden = any(part.startswith(".") for part in path.relative_to(folder.resolve()).parts)
        return path if path.is_file() and not hidden else None
    except (OSError, ValueError, RuntimeError):  # missing, outside, or a loop of links
        return None


class Server:
    """Serves from a thread of its own until it is closed."""

    def __init__(self, site: Site, port: int = 0) -> None:
        try:
            self._listener = _Listener(site, port)
        except OSError as error:
            raise OnnxpressError(
                f"Cannot listen on port {port}: {error.strerror}. Choose another --port, or 0 for any free one."
            ) from error
        self.url = f"http://{LOOPBACK}:{self._listener.server_address[1]}/"
        self._thread = threading.Thread(target=self._listener.serve_forever, args=(0.05,), daemon=True)
        self._thread.start()

    def wait(self) -> None:
        """Return once the server is closed."""
        while self._thread.is_alive():
            self._thread.join(0.5)  # on Windows, Ctrl-C cannot break a wait that has no end

    def close(self) -> None:
        self._listener.shutdown()
        self._listener.server_close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        self.close()


class _Listener(socketserver.ThreadingTCPServer):
    daemon_threads = True
    request_queue_size = 128  # a browser asks for all of a model's chunks at once
    allow_reuse_address = os.name != "nt"  # on Windows it would share a port that is in use

    def __init__(self, site: Site, port: int) -> None:
        self.site = site
        super().__init__((LOOPBACK, port), _Handler)


class _Handler(BaseHTTPRequestHandler):
    server: _Listener

    def handle(self) -> None:
        with contextlib.suppress(ConnectionError):  # a browser hangs up once it has a file's size
            super().handle()

    def do_GET(self) -> None:
        # Another site can point its own name at 127.0.0.1, but cannot make the browser send ours.
        if self.headers.get("Host", "").partition(":")[0].lower() not in (LOOPBACK, "localhost"):
            self.send_error(HTTPStatus.FORBIDDEN, explain=f"Use {LOOPBACK} or localhost")
            return
        name = urllib.parse.unquote(self.path.partition("?")[0]).removeprefix("/")
        name += "index.html" if not name or name.endswith("/") else ""
        content = self._open(name)
        if content is None:
            self.send_error(HTTPStatus.NOT_FOUND)
            return
        with content:
            self.send_response(HTTPStatus.OK)
            self.send_header("Content-Type", _TYPES.get(PurePosixPath(name).suffix, "application/octet-stream"))
            self.send_header("Content-Length", str(content.seek(0, os.SEEK_END)))
            for header, value in _HEADERS.items():
                self.send_header(header, value)
            self.end_headers()
            if self.command == "GET":
                content.seek(0)
                shutil.copyfileobj(content, self.wfile, 1 << 20)

    do_HEAD = do_GET

    def _open(self, name: str) -> BinaryIO | None:
        found = self.server.site(name)
        try:
            return io.BytesIO(found) if isinstance(found, bytes) else found.open("rb") if found else None
        except OSError:
            return None

    def log_message(self, format: str, *args: Any) -> None:
        """Requests are not logged."""
