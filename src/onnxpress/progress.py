"""The callback through which long-running work reports its progress."""

from __future__ import annotations

import datetime
import math
import time
from collections.abc import Callable

# Called with the stage's name and the fraction of it that is done, or None if that is unknown.
Progress = Callable[[str, float | None], None]


def silent(stage: str, done: float | None) -> None:
    """Ignore progress reports."""


class Steps:
    """A progress callback that puts "Step 3 of 6" before each stage's name. The work calls `advance` between steps."""

    def __init__(self, progress: Progress, total: int) -> None:
        self._progress, self._total, self._number = progress, total, 1

    def advance(self) -> None:
        self._number += 1

    def __call__(self, stage: str, done: float | None) -> None:
        self._progress(f"Step {self._number} of {self._total}: {stage}", done)


class Pace:
    """Names the stage of a run over many rows, with its speed and the time left in brackets."""

    def __init__(self, total: int | None) -> None:
        self._total, self._began = total, time.monotonic()

    def rate(self, done: int) -> str:
        rate = done / max(time.monotonic() - self._began, 1e-6)
        return f"{rate:,.{0 if rate >= 100 else 2 if rate < 1 else 1}f} rows a second"

    def stage(self, done: int) -> tuple[str, float | None]:
        if not self._total:
            return f"Running ({done:,} done, {self.rate(done)})" if done else "Running", None
        name, share = f"Running {self._total:,} rows", done / self._total
        if not done:
            return name, share
        left = datetime.timedelta(seconds=math.ceil((time.monotonic() - self._began) * (1 - share) / share))
        return f"{name} ({done:,} done, {self.rate(done)}, {left} left)", share
