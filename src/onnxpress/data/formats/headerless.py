"""Tell a header from a first row of values in which a label, such as "question", is also a usual name of a column."""

from __future__ import annotations

import re
from collections.abc import Sequence

from onnxpress.data.columns import name_key

_LABEL_WORDS, _LABEL_CHARACTERS = 2, 24
# A number, a sentence's end, three words, or more characters than a name has.
_VALUE = re.compile(r"[-+]?[\d.,]+|.*[.?!\u3002\uff01\uff1f]|\S+\s+\S+\s+\S.*|.{40,}", re.DOTALL)


def label_in_header(names: Sequence[str], rows: Sequence[Sequence[str]], known: frozenset[str]) -> str | None:
    """The name that is more likely a label, going by the `rows` below it. `known` has the keys of the usual names."""
    usual = [place for place, name in enumerate(names) if name_key(name) in known]
    others = [place for place, name in enumerate(names) if name and place not in usual]
    if not others:
        return None
    has_value = any(_VALUE.fullmatch(names[place]) for place in others)
    has_texts = not all(_are_labels(_column(rows, place)) for place in others)
    for place in usual:
        cells = _column(rows, place)
        if not cells or not _are_labels(cells):
            continue
        keys = set(map(name_key, cells))
        if name_key(names[place]) in keys:
            return names[place]
        # Two usual names side by side are no accident.
        if len(usual) == 1 and (has_value or (has_texts and len(keys) < len(cells))):
            return names[place]
    return None


def _column(rows: Sequence[Sequence[str]], place: int) -> list[str]:
    return [cell for row in rows if place < len(row) and (cell := row[place].strip())]


def _are_labels(cells: Sequence[str]) -> bool:
    return all(len(cell) <= _LABEL_CHARACTERS and len(cell.split()) <= _LABEL_WORDS for cell in cells)
