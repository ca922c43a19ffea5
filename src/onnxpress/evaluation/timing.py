"""Time several models fairly on a machine that is never quite idle."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TypeVar

import psutil

from onnxpress.runtime.generation.decoder import Chosen, Generator
from onnxpress.runtime.tensors import Tensors

_MAX_ROUNDS = 2000
Time = TypeVar("Time")
Clock = Callable[[], float]


def timed(work: Callable[[], object], clock: Clock = time.perf_counter) -> float:
    began = clock()
    work()
    return clock() - began


def take_turns(timers: Sequence[Callable[[], Time]], seconds: float, min_rounds: int) -> list[list[Time]]:
    """Return each timer's results after a warm-up. The timers are interleaved, so that noise hits them all alike."""
    for timer in timers:
        timer()
    results: list[list[Time]] = [[] for _ in timers]
    deadline = time.perf_counter() + seconds
    while len(results[0]) < min_rounds or (time.perf_counter() < deadline and len(results[0]) < _MAX_ROUNDS):
        for timer, own in zip(timers, results, strict=True):
            own.append(timer())
    return results


def peak_memory() -> int:
    """Return this process's peak resident memory in bytes."""
    if sys.platform == "win32":
        return int(psutil.Process().memory_info().peak_wset)
    if sys.platform == "linux":  # getrusage would count the parent's peak too
        line = next(line for line in Path("/proc/self/status").read_bytes().splitlines() if line.startswith(b"VmHWM"))
        return int(line.split()[1]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if psutil.MACOS else 1024)


def time_generating(
    model: Generator, feed: Tensors, tokens: int, clock: Clock = time.perf_counter
) -> tuple[float, float]:
    """Return the seconds to the first token, and per token for the next `tokens - 1`. End tokens are ignored."""
    began, steps = clock(), model.steps(feed)
    logits = next(steps)
    first = clock()
    for _ in range(tokens - 1):
        logits = steps.send(Chosen(logits.argmax(1)))
    return first - began, (clock() - first) / max(tokens - 1, 1)
