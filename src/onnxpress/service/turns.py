"""Let several threads share one model by taking turns between its calls, so that long work holds up no short work."""

from __future__ import annotations

import collections
import contextlib
import threading
from collections.abc import Callable, Iterator

from onnxpress.runtime.tensors import Engine, Tensors, WrappedEngine


class Turn:
    """A first-in, first-out lock whose holder can pass it on and rejoin the queue."""

    def __init__(self) -> None:
        self._queue: collections.deque[object] = collections.deque()  # the place at its head has the turn
        self._changed = threading.Condition()

    def reserve(self) -> object:
        """Reserve a place in the queue, for a thread that may not have started yet."""
        with self._changed:
            self._queue.append(place := object())
        return place

    @contextlib.contextmanager
    def taken(self, place: object) -> Iterator[None]:
        with self._changed:
            self._changed.wait_for(lambda: self._queue[0] is place)
        try:
            yield
        finally:
            with self._changed:
                self._queue.popleft()
                self._changed.notify_all()

    def pass_on(self) -> None:
        """Go to the back of the queue, and block until it is this thread's turn again."""
        with self._changed:
            place = self._queue[0]
            self._queue.rotate(-1)
            self._changed.notify_all()
            self._changed.wait_for(lambda: self._queue[0] is place)


class Pauses(threading.local):
    """A per-thread hook that runs before each model call. It may block, or raise to abandon the work."""

    before_call: Callable[[], None] = staticmethod(lambda: None)

    def around(self, engine: Engine) -> Engine:
        def run(feed: Tensors) -> Tensors:
            self.before_call()
            return engine(feed)

        return WrappedEngine(engine.inputs, run)
