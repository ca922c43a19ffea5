"""Run ONNX files in a subprocess, so that a crash in an engine fails a check and does not end this process."""

from __future__ import annotations

import contextlib
import itertools
import logging
import weakref
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from onnxpress.errors import OnnxpressError
from onnxpress.runtime.clock import processor_time
from onnxpress.runtime.opening import open_file
from onnxpress.runtime.providers import UnloadableError
from onnxpress.runtime.tensors import Engine, Tensors, TensorType, WrappedEngine
from onnxpress.runtime.workers import Worker, WorkerDiedError, in_own_process

_Opening = tuple[Path, Sequence[str], int | None, bool]  # a file, its providers, its threads, and whether it is fused


class CrashError(UnloadableError):
    """The engine crashed its subprocess."""


class Sandbox:
    """Opens ONNX files in a subprocess, which restarts after a crash. Running out of memory raises MemoryError."""

    def __init__(self, threads: int | None = None) -> None:
        """`threads` is the default thread count for `open`."""
        self._threads, self._stack = threads, contextlib.ExitStack()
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

    def open(
        self, path: Path, providers: Sequence[str] = (), threads: int | None = None, is_fused: bool = False
    ) -> Engine:
        number, opening = next(self._numbers), (path, providers, threads or self._threads, is_fused)
        inputs, warning = self._ask("open", number, opening)
        if warning:
            logging.getLogger("onnxpress").warning(warning)
        engine = WrappedEngine(inputs, lambda feed: self._ask("run", number, opening, dict(feed)))
        weakref.finalize(engine, self._unused.append, number)
        return engine

    def processor_time(self) -> float:
        """Return the CPU time of the subprocess's thread that runs the files."""
        return float(self._started().ask("clock"))

    def _started(self) -> Worker:
        self._worker = self._worker or self._stack.enter_context(in_own_process(_Sessions))
        return self._worker

    def _ask(self, method: str, number: int, opening: _Opening, *arguments: object) -> Any:
        worker = self._started()
        try:
            while self._unused:
                worker.ask("close", self._unused.pop())
            return worker.ask(method, number, opening, *arguments)
        except WorkerDiedError as death:
            self.close()
            if not death.crash:
                raise
            doing = "loaded" if method == "open" else "ran"
            engine = "The fused engine" if opening[3] else "ONNX Runtime"
            raise CrashError(f"{engine} crashed ({death.crash}) as it {doing} {opening[0].name}.") from None


class _Sessions:
    def __init__(self) -> None:
        self._opened: dict[int, Engine] = {}

    def open(self, number: int, opening: _Opening) -> tuple[Mapping[str, TensorType], str]:
        with _telling_want_of_memory():
            self._opened[number] = engine = open_file(*opening)
        return engine.inputs, getattr(engine, "warning", "")

    def run(self, number: int, opening: _Opening, feed: Tensors) -> Tensors:
        if number not in self._opened:  # it was opened in a process that has crashed since
            self.open(number, opening)
        with _telling_want_of_memory():
            return self._opened[number](feed)

    def clock(self) -> float:
        return processor_time()

    def close(self, number: int) -> None:
        self._opened.pop(number, None)


@contextlib.contextmanager
def _telling_want_of_memory() -> Iterator[None]:
    """Turn ONNX Runtime's allocation failures, which look like any other error, into MemoryError."""
    try:
        yield
    except OnnxpressError as error:
        if any(words in str(error) for words in ("Failed to allocate", "bad_alloc", "bad allocation")):
            raise MemoryError from error
        raise
