"""An even, repeatable choice from a stream of unknown length."""

from __future__ import annotations

import heapq
import itertools
import random
from collections.abc import Callable, Iterable
from typing import TypeVar

Item = TypeVar("Item")

_LONGEST_RUN = 32


def choose(items: Iterable[Item], limit: int) -> tuple[list[Item], int]:
    """At most `limit` items in their own order, and how many there were. Only positions decide which."""
    draw = random.Random(0).random  # the one method whose sequence Python keeps the same across versions
    kept: list[tuple[int, Item]] = []
    count = 0
    for count, item in enumerate(items, 1):
        if count <= limit:
            kept.append((count, item))
        elif (slot := int(draw() * count)) < limit:
            kept[slot] = (count, item)
    return [item for _, item in sorted(kept, key=lambda entry: entry[0])], count


def choose_runs(items: Iterable[Item], limit: int, key: Callable[[Item], object]) -> tuple[list[Item], int]:
    """As `choose`, but neighbours with the same key are taken or left together, up to `_LONGEST_RUN` at a time."""
    draw = random.Random(0).random
    kept: list[tuple[float, int, Item]] = []  # a heap, with the next to go on top
    count, luck = 0, 0.0
    for _, run in itertools.groupby(items, key):
        for place, item in enumerate(run):
            count, luck = count + 1, luck if place % _LONGEST_RUN else draw()
            (heapq.heappush if len(kept) < limit else heapq.heappushpop)(kept, (luck, -count, item))
    return [item for _, _, item in sorted(kept, key=lambda entry: -entry[1])], count
