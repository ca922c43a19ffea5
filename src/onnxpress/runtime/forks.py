"""Keep a session usable after a fork. The child inherits the parent's memory and lock states, but not its threads."""

from __future__ import annotations

import contextlib
import ctypes
import os
import threading
from collections.abc import Callable, Iterator
from typing import Generic, TypeVar

T = TypeVar("T")


class ForkSafe(Generic[T]):
    """Holds a session, so that a forked child neither frees the parent's nor waits on threads that it lacks."""

    def __init__(self, session: T, has_threads: bool, for_child: Callable[[T], T]) -> None:
        """In a child where the parent's session is unsafe to call, `for_child(session)` supplies the one to use."""
        self._held, self._has_threads, self._for_child = _Held(session), has_threads, for_child
        self._locks: dict[int, threading.Lock] = {}  # by process, since a lock may be inherited while it is taken

    @contextlib.contextmanager
    def use(self) -> Iterator[T]:
        process = os.getpid()
        with self._locks.setdefault(process, threading.Lock()):
            if (held := self._held).process != process:
                is_safe = not self._has_threads and not held.callers
                held = self._held = _Held(held.session if is_safe else self._for_child(held.session))
        held.callers.add(threading.get_ident())
        try:
            yield held.session
        finally:
            held.callers.discard(threading.get_ident())


class _Held(Generic[T]):
    def __init__(self, session: T) -> None:
        self.session, self.process = session, os.getpid()
        self.callers: set[int] = set()
        self._reference = ctypes.py_object(session)

    # The defaults outlast this module's globals, which Python may clear first as it exits.
    def __del__(
        self, process: Callable[[], int] = os.getpid, keep: Callable[[object], object] = ctypes.pythonapi.Py_IncRef
    ) -> None:
        # Freeing a session joins its threads, which a child lacks. A leaked reference prevents that, even at exit.
        if process() != self.process:
            keep(self._reference)
