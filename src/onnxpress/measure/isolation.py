"""ONNX files that may not fit in memory, run in a process of their own."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from pathlib import Path

from onnxpress.errors import OnnxpressError
from onnxpress.measure.session import Session
from onnxpress.measure.workers import in_own_process
from onnxpress.tasks.frontend import Runner
from onnxpress.tasks.task import Tensors


class _Sessions:
    def __init__(self) -> None:
        self._opened: dict[Path, Session] = {}

    def open(self, path: Path) -> None:
        with _telling_want_of_memory():
            self._opened[path] = Session(path)

    def run(self, path: Path, feed: Tensors) -> Tensors:
        with _telling_want_of_memory():
            return self._opened[path](feed)


@contextlib.contextmanager
def _telling_want_of_memory() -> Iterator[None]:
    """ONNX Runtime reports it as it does any other error."""
    try:
        yield
    except OnnxpressError as error:
        if any(words in str(error) for words in ("Failed to allocate", "bad_alloc", "bad allocation")):
            raise MemoryError from error
        raise


@contextlib.contextmanager
def isolated() -> Iterator[Callable[[Path], Runner]]:
    """A function that opens files. They and their runners raise WorkerDiedError if memory runs out."""
    with in_own_process(_Sessions) as sessions:

        def open_file(path: Path) -> Runner:
            sessions.ask("open", path)
            return functools.partial(sessions.ask, "run", path)

        yield open_file
