"""One long-lived process that tries architectures, since importing PyTorch takes as long as a tiny build."""

from __future__ import annotations

import gc
import multiprocessing
import tempfile
import time
from collections.abc import Iterable, Iterator
from multiprocessing.connection import Connection
from pathlib import Path

import psutil

from benchmarks.architectures.outcome import Outcome, Status


def sweep(names: Iterable[str], seconds: float) -> Iterator[Outcome]:
    """An architecture that kills the worker, or takes over `seconds` of processor time, costs only its own result."""
    worker = None
    try:
        for name in names:
            worker = worker or _Worker()
            with tempfile.TemporaryDirectory(prefix="onnxpress-architectures-") as folder:
                answer = worker.ask(name, Path(folder), seconds)
                if isinstance(answer, str):
                    worker.stop()
                    worker, answer = None, Outcome(name, Status.CRASHED, reason=answer)
            yield answer
    finally:
        if worker is not None:
            worker.stop()


class _Worker:
    def __init__(self) -> None:
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,))
        self._process.start()
        theirs.close()

    def ask(self, name: str, folder: Path, seconds: float) -> Outcome | str:
        """The outcome, or why there is none."""
        try:
            used = psutil.Process(self._process.pid).cpu_times
            limit, hung = used().user + seconds, time.monotonic() + 20 * seconds
            self._pipe.send((name, folder))
            while not self._pipe.poll(1):
                if used().user > limit or time.monotonic() > hung:
                    return f"It took more than {seconds:g} seconds."
            return self._pipe.recv()
        except (EOFError, OSError, psutil.Error):
            self._process.join()
            return f"The process died with status {self._process.exitcode}."

    def stop(self) -> None:
        self._process.kill()
        self._process.join()


def _serve(pipe: Connection) -> None:
    from benchmarks.architectures.trial import try_architecture

    gc.freeze()  # or each collection walks all of PyTorch and Transformers
    gc.set_threshold(50_000)
    while True:
        pipe.send(try_architecture(*pipe.recv()))
