"""Estimate which models fit in memory. In a container, the limit is the container's and not the machine's."""

from __future__ import annotations

import contextlib
from pathlib import Path

import psutil

from onnxpress.figures import size

_CONTAINER_LIMITS = (Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes"))
# Tuning holds the original, the graph in ONNX Runtime, statistics and the rounded weights, beside the libraries.
_COPIES, _LIBRARY_BYTES = 5, 800_000_000


def held_bytes(memory: int) -> int:
    """Return the size in bytes of the largest fp32 model that can be tuned in `memory` bytes."""
    return max(memory - _LIBRARY_BYTES, 0) // _COPIES


# ONNX Runtime repacks weights as it loads them, and on a CPU it widens fp16.
_LOADED_SHARE, _LOADED_HALF_SHARE, _PROCESS_BYTES = 2, 3, 200_000_000


def total_memory() -> int:
    limits = [int(psutil.virtual_memory().total)]
    for path in _CONTAINER_LIMITS:
        with contextlib.suppress(OSError, ValueError):  # there is no such file, or it says "max"
            limits.append(int(path.read_text(encoding="ascii")))
    return min(limits)


def spare_memory(allowed: int) -> int:
    """Return the bytes that another process could take, if it and this one may use `allowed` bytes together."""
    return max(min(int(psutil.virtual_memory().available), allowed - int(psutil.Process().memory_info().rss)), 0)


def why_not_runnable(file_size: float, half: bool, memory: int) -> str | None:
    needed = int(file_size * (_LOADED_HALF_SHARE if half else _LOADED_SHARE)) + _PROCESS_BYTES
    spare = spare_memory(memory)
    return f"running it takes about {size(needed)} of memory, and {size(spare)} is free" if needed > spare else None
