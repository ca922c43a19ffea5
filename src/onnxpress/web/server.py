"""Run an ASGI app under Uvicorn, on a thread of its own."""

from __future__ import annotations

import socket
import threading
import time
from typing import Self

import uvicorn
from starlette.types import ASGIApp

from onnxpress.errors import OnnxpressError

LOOPBACK = "127.0.0.1"
_CLOSING_SECONDS = 60  # how long closing waits for pending requests


class Server:
    """An HTTP server that starts in the constructor and runs until it is closed."""

    def __init__(self, app: ASGIApp, host: str = LOOPBACK, port: int = 0) -> None:
        try:
            listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
        except (OSError, UnicodeError, TypeError) as error:
            raise OnnxpressError(
                f"Cannot listen on {host}, port {port}: {getattr(error, 'strerror', error)}. Choose another --port (0 "
                "takes any free one), or another --host."
            ) from error
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # or a small answer waits 40 ms for an ACK
        self.url = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}/"
        config = uvicorn.Config(
            app,
            log_config=None,
            access_log=False,
            server_header=False,
            lifespan="off",
            ws="none",
            timeout_graceful_shutdown=_CLOSING_SECONDS,
        )
        self._server = uvicorn.Server(config)
        self._thread = threading.Thread(target=self._server.run, args=([listener],), daemon=True)
        self._thread.start()
        while self._thread.is_alive() and not self._server.started:
            time.sleep(0.005)

    def wait(self) -> None:
        """Return once the server is closed."""
        while self._thread.is_alive():
            time.sleep(0.05)  # a join that a signal interrupts would mark the thread as ended

    def close(self) -> None:
        """Stop accepting requests, and return once the pending ones are answered."""
        self._server.should_exit = True
        self.wait()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *raised: object) -> None:
        self.close()
