"""A CPU-time clock, for timings that other programs' load does not disturb."""

from __future__ import annotations

import sys
import time


def processor_time() -> float:
    """Return this thread's CPU seconds. Windows counts those in steps of 16 ms, so it gets the wall clock."""
    return time.perf_counter() if sys.platform == "win32" else time.thread_time()
