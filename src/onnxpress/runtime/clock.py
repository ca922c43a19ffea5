"""A clock that other programs' work does not advance."""

from __future__ import annotations

import sys
import time


def processor_time() -> float:
    """The seconds for which this thread has run. Windows counts those in steps of 16 ms, so it gets the wall clock."""
    return time.perf_counter() if sys.platform == "win32" else time.thread_time()
