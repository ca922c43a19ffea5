"""Run ONNX files in a process of their own, so that a crash of ONNX Runtime fails a check and does not end ours."""

from __future__ import annotations

import contextlib
import itertools
import logging
import weakref
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from onnxpress.errors import OnnxpressError
from onnxpress.measure.providers import UnloadableError
from onnxpress.measure.session import Session
from onnxpress.measure.workers import Worker, WorkerDiedError, in_own_process
from onnxpress.tasks.frontend import Runner
from onnxpress.tasks.task import Tensors

_Opening = tuple[Path, Sequence[str], int | None]  # a file, its providers and its threads


class CrashError(UnloadableError):
    """ONNX Runtime took its process down."""


class Sandbox:
    """Opens files like `Session`. After a crash the next call starts a new process. MemoryError means no room."""

    def __init__(self) -> None:
        self._stack = contextlib.ExitStack()
        self._worker: Worker | None = None
        self._numbers = itertools.count()
        self._unused: list[int] = []

    def __enter__(self) -> Sandbox:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        self._worker = None
        self._stack.close()

    def open(self, path: Path, providers: Sequence[str] = (), threads: int | None = None) -> Runner:
        number, opening = next(self._numbers), (path, providers, threads)
        if warning := self._ask("open", number, opening):
            logging.getLogger("onnxpress").warning(warning)

        def run(feed: Tensors) -> Tensors:
            outputs: Tensors = self._ask("run", number, opening, dict(feed))
            return outputs

        weakref.finalize(run, self._unused.append, number)
        return run

    def _ask(self, method: str, number: int, opening: _Opening, *arguments: object) -> Any:
        self._worker = self._worker or self._stack.enter_context(in_own_process(_Sessions))
        try:
            while self._unused:
                self._worker.ask("close", self._unused.pop())
            return self._worker.ask(method, number, opening, *arguments)
        except WorkerDiedError as death:
            self.close()
            if not death.crash:
                raise
            doing = "loaded" if method == "open" else "ran"
            raise CrashError(f"ONNX Runtime crashed ({death.crash}) as it {doing} {opening[0].name}.") from None


class _Sessions:
    def __init__(self) -> None:
        self._opened: dict[int, Session] = {}

    def open(self, number: int, opening: _Opening) -> str:
        with _telling_want_of_memory():
            self._opened[number] = Session(*opening)
        return self._opened[number].warning

    def run(self, number: int, opening: _Opening, feed: Tensors) -> Tensors:
        if number not in self._opened:  # it was opened in a process that has crashed since
            self.open(number, opening)
        with _telling_want_of_memory():
            return self._opened[number](feed)

    def close(self, number: int) -> None:
        self._opened.pop(number, None)


@contextlib.contextmanager
def _telling_want_of_memory() -> Iterator[None]:
    """ONNX Runtime reports it as it does any other error."""
    try:
        yield
    except OnnxpressError as error:
        if any(words in str(error) for words in ("Failed to allocate", "bad_alloc", "bad allocation")):
            raise MemoryError from error
        raise
