"""Timing several things fairly on a machine that is never quite idle."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path

import psutil

_MAX_ROUNDS = 2000


def timed(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def take_turns(timers: Sequence[Callable[[], float]], seconds: float, min_rounds: int) -> list[list[float]]:
    """Each timer's results after a warm-up. They take turns, so that a slow spell hits them all alike."""
    for timer in timers:
        timer()
    results: list[list[float]] = [[] for _ in timers]
    deadline = time.perf_counter() + seconds
    while len(results[0]) < min_rounds or (time.perf_counter() < deadline and len(results[0]) < _MAX_ROUNDS):
        for timer, own in zip(timers, results, strict=True):
            own.append(timer())
    return results


def peak_memory() -> int:
    """The most bytes that this process has held."""
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    if sys.platform == "linux":  # getrusage would count the parent's peak too
        line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith("VmHWM"))
        return int(line.split()[1]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024)
