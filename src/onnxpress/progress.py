"""How long work says where it is."""

from __future__ import annotations

from collections.abc import Callable

# Called with the stage's name, and the share of it that is done where that is known.
Progress = Callable[[str, float | None], None]


def silent(stage: str, done: float | None) -> None:
    """The progress of a caller that asked for none."""
