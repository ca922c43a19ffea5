"""Something about shapes that was true of the traced example, and that the graph takes for granted."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Assumption:
    description: str
    broken_at: Mapping[str, int]  # a size for each free axis, at which it does not hold
