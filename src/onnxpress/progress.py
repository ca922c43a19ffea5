"""The callback through which long-running work reports its progress."""

from __future__ import annotations

from collections.abc import Callable

# Called with the stage's name and the fraction of it that is done, or None if that is unknown.
Progress = Callable[[str, float | None], None]


def silent(stage: str, done: float | None) -> None:
    """Ignore progress reports."""
