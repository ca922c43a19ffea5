"""The fused engine's pool of helper threads, which all models of a process share."""

from __future__ import annotations

import ctypes
import functools
import os
import queue
import sys
import threading
from collections.abc import Callable
from typing import Any

import psutil

from onnxpress.errors import OnnxpressError
from onnxpress.runtime.fused.kernels.code import Code
from onnxpress.runtime.fused.kernels.compiler import compiled
from onnxpress.runtime.fused.kernels.driver import Job, drive
from onnxpress.runtime.fused.kernels.instruction_sets import InstructionSet
from onnxpress.runtime.fused.kernels.phases import Board, assist, lead

_Function = ctypes.CFUNCTYPE(None, ctypes.c_void_p)  # ctypes releases the GIL during the call


def usual_threads() -> int:
    """Return the default thread count: one per physical core that this process may use, as in ONNX Runtime."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def team(instructions: InstructionSet) -> Team:
    return _team(os.getpid(), instructions)


@functools.cache
def _team(process: int, instructions: InstructionSet) -> Team:
    """Cache the team by process id, since a forked child has none of its parent's threads."""
    return Team(instructions)


class Team:
    def __init__(self, instructions: InstructionSet) -> None:
        def address(write: Callable[[Code], None]) -> int:
            return compiled(write.__name__, instructions, write)

        offer = ctypes.CDLL("kernel32").SwitchToThread if sys.platform == "win32" else ctypes.CDLL(None).sched_yield
        self._board = board = (ctypes.c_int64 * (max(Board) + 1))()
        board[Board.DRIVER], board[Board.YIELD] = address(drive), ctypes.cast(offer, ctypes.c_void_p).value or 0
        self._drive, self._lead, self._assist = (_Function(address(write)) for write in (drive, lead, assist))
        self._calls: queue.SimpleQueue[None] = queue.SimpleQueue()
        self._helpers: list[threading.Thread] = []

    def rouse(self, threads: int) -> None:
        """Start or wake `threads - 1` helper threads, so that they poll for the next job."""
        while len(self._helpers) < threads - 1:
            helper = threading.Thread(target=self._help, name="onnxpress", daemon=True)
            try:
                helper.start()
            except RuntimeError as error:
                raise OnnxpressError(f"The system would not start {threads} threads. Pass fewer --threads.") from error
            self._helpers.append(helper)
        for _ in range(threads - 1 - self._board[Board.AWAKE] - self._calls.qsize()):
            self._calls.put(None)

    def run(self, job: Any) -> None:
        """Run a job to completion. When this returns, no thread reads the job's memory."""
        job[Job.BOARD] = board = ctypes.addressof(self._board)
        if job[Job.PARTS] == 1:
            self._drive(job)
        else:
            self.rouse(job[Job.PARTS])
            self._lead((ctypes.c_int64 * 2)(board, ctypes.addressof(job)))

    def _help(self) -> None:
        while True:
            self._calls.get()
            self._assist(self._board)
