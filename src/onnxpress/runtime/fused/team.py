"""The threads that help a caller with its job. All models of a process share them."""

from __future__ import annotations

import ctypes
import os
import queue
import sys
import threading
from collections.abc import Callable

import psutil

_queues: dict[int, queue.SimpleQueue[Callable[[], None]]] = {}  # by process: a forked child has no helpers yet
_helpers: dict[int, list[threading.Thread]] = {}


def usual_threads() -> int:
    """One for each physical core that this process may use, as in ONNX Runtime."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def yield_address() -> int:
    if sys.platform == "win32":
        return ctypes.cast(ctypes.windll.kernel32.SwitchToThread, ctypes.c_void_p).value or 0
    return ctypes.cast(ctypes.CDLL(None).sched_yield, ctypes.c_void_p).value or 0


def together(work: Callable[[], None], threads: int) -> None:
    """Call `work` here, and on other threads as they become free. It must hold on to all that a late one reads."""
    if threads > 1:
        process = os.getpid()
        jobs, helpers = _queues.setdefault(process, queue.SimpleQueue()), _helpers.setdefault(process, [])
        while len(helpers) < threads - 1:
            helpers.append(helper := threading.Thread(target=_help, args=(jobs,), name="onnxpress", daemon=True))
            helper.start()
        for _ in range(threads - 1):
            jobs.put(work)
    work()


def _help(jobs: queue.SimpleQueue[Callable[[], None]]) -> None:
    while True:
        jobs.get()()
