"""An even, repeatable choice from a stream of unknown length."""

from __future__ import annotations

import random
from collections.abc import Iterable
from typing import TypeVar

Item = TypeVar("Item")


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
