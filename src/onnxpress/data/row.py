"""One row of data as every format hands it over, before its columns have roles."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from onnxpress.errors import OnnxpressError


@dataclass(slots=True)
class Row:
    where: str  # for messages: "reviews.csv, line 7"
    names: tuple[str, ...] | None  # None for a bare text, pair or image
    values: Sequence[object]
    separator: str = ""  # set for CSV and TSV, where numbers, booleans and lists are spelled as text

    def place(self, number: int) -> str:
        """`where` without the file's name. The rows of a folder have none, and go by their `number`."""
        found = re.search(r", ((?:line|item|row) \d+)$", self.where)
        return found[1] if found else f"file {number}"


def row_of(item: Any, where: str) -> Row:
    """A row from a JSON value or a Python object."""
    if isinstance(item, tuple) and hasattr(item, "_asdict"):
        item = item._asdict()
    if isinstance(item, Mapping):
        return Row(where, tuple(map(str, item)), tuple(item.values()))
    if not isinstance(item, list | tuple):
        return Row(where, None, (item,))
    if len(item) > 2 or not all(isinstance(part, str | None) for part in item):
        raise OnnxpressError(
            f"{where}: {shown(item)} is not a pair of texts. "
            'Give a record with named fields, such as {"text": "...", "label": 1}.'
        )
    return Row(where, None, tuple(item))


def shown(value: object) -> str:
    """A value, short enough for a message."""
    return reprlib.repr(value)
