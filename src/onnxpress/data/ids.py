"""Convert row ids for an output file, keeping their type wherever the format allows it."""

from __future__ import annotations

from collections.abc import Collection, Iterable
from decimal import Decimal
from typing import Any

import numpy as np

from onnxpress.runtime.media.values import is_missing

_DECIMAL_DIGITS = 38  # the most in Arrow's decimal128


def plain_id(value: object) -> object:
    return None if is_missing(value) else value.item() if isinstance(value, np.generic) else value


def text_id(value: object, notes: dict[str, None]) -> object:
    """Convert an id of bytes to hexadecimal, with a note, since JSON and CSV cannot hold bytes."""
    if not isinstance(value, bytes):
        return value
    notes["The ids are binary, and were written in hexadecimal. A .parquet output keeps them as bytes."] = None
    return value.hex()


def kinds_of_id(ids: Iterable[object]) -> list[object]:
    """Return one id of each kind that needs its own column type. Integers are told apart by sign and width."""
    kinds: dict[object, object] = {}
    for value in map(plain_id, ids):
        if type(value) is int:
            kinds[value < 0, value >= 2**63, not -(2**63) <= value < 2**64, abs(value) >= 10**_DECIMAL_DIGITS] = value
        elif value is not None:
            kinds[type(value), value.as_tuple().exponent if isinstance(value, Decimal) else None] = value
    return list(kinds.values())


def id_column_type(arrow: Any, kinds: Collection[Any]) -> Any:
    """Return the Arrow type that holds every id in `kinds` unchanged, or None if they must be written as text."""
    if all(type(value) is int for value in kinds):
        ranges = {arrow.int64(): range(-(2**63), 2**63), arrow.uint64(): range(2**64)}
        ranges[arrow.decimal128(_DECIMAL_DIGITS)] = range(1 - 10**_DECIMAL_DIGITS, 10**_DECIMAL_DIGITS)
        return next((column for column, held in ranges.items() if all(value in held for value in kinds)), None)
    if len(set(map(type, kinds))) > 1:
        return None
    try:
        column = arrow.array(list(kinds)).type
    except (arrow.ArrowException, ValueError, TypeError):
        return None
    return arrow.decimal128(_DECIMAL_DIGITS, column.scale) if arrow.types.is_decimal128(column) else column
