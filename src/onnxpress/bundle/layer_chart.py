"""The bars of the report's chart of error by layer."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from onnxpress.results import EXACT_DB, WeightReport

_MOST_MARKED = 5


@dataclass(frozen=True)
class Bar:
    name: str
    db: float
    share: float  # the error relative to the worst layer's; a bar in dB would make the worst layer the shortest
    marked: bool


def layer_bars(weights: Sequence[WeightReport]) -> list[Bar]:
    """Return a bar for each measured layer, sorted by name, which in most models is the order of depth."""
    measured = sorted((weight.db, weight.name) for weight in weights if weight.db is not None)
    marked = min(_MOST_MARKED, (len(measured) + 2) // 3)
    bars = [
        Bar(name, db, 10 ** ((measured[0][0] - db) / 20) if db < EXACT_DB else 0, rank < marked and db < EXACT_DB)
        for rank, (db, name) in enumerate(measured)
    ]
    return sorted(bars, key=lambda bar: re.sub(r"\d+", lambda number: number[0].zfill(9), bar.name))
