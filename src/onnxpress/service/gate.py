"""The middleware in front of every route: it checks the API key, limits bodies and the queue, and records metrics."""

from __future__ import annotations

import asyncio
import hmac
import time
from typing import Any

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from onnxpress.service.limits import Limits
from onnxpress.service.metrics import Metrics
from onnxpress.service.refusals import RefusalError, refusal

_OPEN_PATHS = ("/health", "/docs", "/openapi.json")  # they tell only the model's task, and an example of its input
_GONE = 499  # as nginx counts a request whose client left
_BODY_SECONDS = 60  # a client that stalls would hold its place in the queue


class Gate:
    """ASGI middleware. It runs on the event loop alone, so its counts need no lock."""

    def __init__(self, app: ASGIApp, limits: Limits, api_key: str | None, metrics: Metrics) -> None:
        self._app, self._limits, self._metrics = app, limits, metrics
        self._key = api_key.encode() if api_key else None
        self._requests = self._bytes = 0
        metrics.in_hand.set_function(lambda: self._requests)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
            return
        began, path, status = time.perf_counter(), scope["path"].removeprefix(scope.get("root_path", "")), _GONE

        async def noting_status(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            self._authorize(scope, path)
            await (self._queued if scope["method"] == "POST" else self._app)(scope, receive, noting_status)
        except RefusalError as error:
            await refusal(path, error.status, str(error))(scope, receive, noting_status)
        except Exception:
            status = 500
            raise
        finally:
            self._metrics.count(path, status, time.perf_counter() - began)

    def _authorize(self, scope: Scope, path: str) -> None:
        if self._key is None or path in _OPEN_PATHS:
            return
        scheme, _, given = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
        if scheme.lower() != b"bearer" or not hmac.compare_digest(given.strip(), self._key):
            raise RefusalError(401, "The API key is missing or wrong. Send it as `Authorization: Bearer KEY`.")

    async def _queued(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._requests >= self._limits.max_queue:
            raise RefusalError(429, f"The queue is full, with {self._requests:,} requests. Try again shortly.")
        headers = dict(scope["headers"])
        if (stated := headers.get(b"content-length", b"")).isdigit():
            self._refuse_size(int(stated))
        parts: list[bytes] = []
        self._requests += 1
        try:
            if await self._read(receive, parts):
                parts[:] = [b"".join(parts)]
                if not headers.get(b"content-type", b"").lower().startswith(b"multipart/"):
                    self._limits.refuse_many_items(parts[0])
                await self._until_gone(scope, parts[0], receive, send)
        finally:
            self._requests, self._bytes = self._requests - 1, self._bytes - sum(map(len, parts))

    async def _until_gone(self, scope: Scope, body: bytes, receive: Receive, send: Send) -> None:
        """Run the route, and cancel it if its client leaves before the answer is complete."""
        unread, is_complete = [{"type": "http.request", "body": body}], False
        gone = asyncio.ensure_future(receive())  # after the body, the only message is the disconnect

        async def again() -> Message:
            return unread.pop() if unread else await asyncio.shield(gone)

        async def noting_the_end(message: Message) -> None:
            nonlocal is_complete
            is_complete = message["type"] == "http.response.body" and not message.get("more_body")
            await send(message)

        try:
            async with asyncio.timeout(None) as deadline:

                def give_up(_: object) -> None:
                    if not is_complete:
                        deadline.reschedule(0)

                gone.add_done_callback(give_up)
                try:
                    await self._app(scope, again, noting_the_end)
                finally:
                    is_complete = True
                    gone.cancel()
        except TimeoutError:
            if not deadline.expired():
                raise

    async def _read(self, receive: Receive, parts: list[bytes]) -> bool:
        """Read the whole request body into `parts`. Returns False if the client has disconnected."""
        size, message = 0, dict[str, Any](type="http.request", more_body=True)
        try:
            async with asyncio.timeout(_BODY_SECONDS):
                while message.get("more_body"):
                    message = dict(await receive())
                    parts.append(part := message.get("body", b""))
                    size, self._bytes = size + len(part), self._bytes + len(part)
                    self._refuse_size(size)
                    if self._bytes > self._limits.bytes_in_hand:
                        raise RefusalError(429, "The queue is full of large requests. Try again shortly.")
        except TimeoutError:
            raise RefusalError(408, f"The body did not arrive within {_BODY_SECONDS} seconds.") from None
        return bool(message["type"] == "http.request")

    def _refuse_size(self, size: int) -> None:
        if size > self._limits.max_body:
            raise RefusalError(413, f"A body may have at most {self._limits.max_body:,} bytes. Split the request.")
