"""Run an object in a subprocess, to isolate its memory use and its crashes."""

from __future__ import annotations

import contextlib
import importlib
import os
import pickle  # only ever between these two processes, over their own pipes
import signal
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Iterator
from typing import Any

import psutil

from onnxpress.errors import OnnxpressError

_DYING_SECONDS = 60  # a core dump of a large model takes a while
_WINDOWS_FAULTS = 0xC0000000  # exit statuses from here up are exceptions, such as an access violation
_OUT_OF_MEMORY = 112  # the exit status of a worker that got a MemoryError outside a call; no library is known to use it


class WorkerDiedError(MemoryError):
    """A worker process died. `crash` names the fault; if it is empty, the worker most likely ran out of memory."""

    def __init__(self, crash: str = "") -> None:
        super().__init__(crash)
        self.crash = crash


class Worker:
    def __init__(self, process: subprocess.Popen[bytes]) -> None:
        self._process = process

    def ask(self, method: str, *arguments: object) -> Any:
        """Call a method of the object in the subprocess, and return its result."""
        assert self._process.stdin is not None and self._process.stdout is not None
        try:
            pickle.dump((method, arguments), self._process.stdin)
            self._process.stdin.flush()
            answer, error = pickle.load(self._process.stdout)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise WorkerDiedError(self._cause()) from None
        if error is not None:
            raise error
        return answer

    def _cause(self) -> str:
        try:
            return _crash(self._process.wait(_DYING_SECONDS))
        except subprocess.TimeoutExpired:
            return "a garbled answer"


def _crash(status: int) -> str:
    """Name the fault behind an exit status, or return "" if the status suggests a lack of memory."""
    if status == _OUT_OF_MEMORY:
        return ""
    if status >= 0:
        return f"status {status:#x}" if status >= _WINDOWS_FAULTS else f"exit status {status}"
    name = next((known.name for known in signal.Signals if known == -status), f"signal {-status}")
    return "" if name == "SIGKILL" else name  # the signal by which the system frees memory


@contextlib.contextmanager
def in_own_process(kind: type) -> Iterator[Worker]:
    """Construct `kind()` in a new process, and yield a `Worker` that calls its methods."""
    # Idle OpenMP threads would spin, and take the cores from whatever runs next.
    environment = {**os.environ, "GOMP_SPINCOUNT": "10000", "KMP_BLOCKTIME": "1"}
    command = [sys.executable, "-P", "-m", __name__, kind.__module__, kind.__name__, str(os.getpid())]
    pipe = subprocess.PIPE
    process = subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, env=environment)
    try:
        yield Worker(process)
    finally:
        process.kill()
        process.communicate()


def _die_with(parent: psutil.Process) -> None:
    """Exit when the parent does. A killed parent cannot stop us, and a running call may hold gigabytes for minutes."""
    with contextlib.suppress(psutil.NoSuchProcess):
        while parent.is_running() and parent.status() != psutil.STATUS_ZOMBIE:
            time.sleep(0.5)
    os._exit(1)


def _serve(module: str, name: str, parent: str) -> None:
    threading.Thread(target=_die_with, args=(psutil.Process(int(parent)),), daemon=True).start()
    answers = os.fdopen(os.dup(sys.stdout.fileno()), "wb")
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # a library's stray print must not pass for an answer
    served = getattr(importlib.import_module(module), name)()
    while True:
        method, arguments = pickle.load(sys.stdin.buffer)
        try:
            pickle.dump((getattr(served, method)(*arguments), None), answers)
        except OnnxpressError as error:
            pickle.dump((None, error), answers)
        except MemoryError:
            pickle.dump((None, WorkerDiedError()), answers)
        except Exception:  # a bug, which must not be mistaken for running out of memory
            pickle.dump((None, RuntimeError(traceback.format_exc())), answers)
        answers.flush()


if __name__ == "__main__":
    try:
        _serve(*sys.argv[1:])
    except MemoryError:  # while it started, or read a request
        os._exit(_OUT_OF_MEMORY)
