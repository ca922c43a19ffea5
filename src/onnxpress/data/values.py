"""Convert a cell to the type that its role needs. Each function returns None if it is empty, or raises ValueError."""

from __future__ import annotations

import ast
import json
import math
import re
import unicodedata
from decimal import Decimal

import numpy as np

from onnxpress.runtime.media.values import is_missing

_NUMBER = int | float | Decimal | np.number
_MISSING = ("n/a", "#n/a", "nan", "null", "\\n")  # as spreadsheets, pandas and databases write it
_BOOLEANS = {"true": "1", "false": "0"}
_WHOLE_WITH_ZEROS = re.compile(r"(-?\d+)(?:\.0+|,00?)")
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")
_LIST_ITEM = re.compile(r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*"|-?\d+""")


def as_text(value: object) -> str | None:
    if isinstance(value, str):
        # JSON can hold a lone surrogate, which tokenizers refuse.
        return (value if value.isascii() else _HALF_CHARACTER.sub("\ufffd", value)).strip() or None
    if is_missing(value):
        return None
    if isinstance(value, _NUMBER):
        return str(value)
    raise ValueError("is not text")


def as_label(value: object, separator: str = "") -> str | None:
    if isinstance(value, bool | np.bool_):
        return str(int(value))
    if not isinstance(value, str | _NUMBER) and not is_missing(value):
        raise ValueError("is not one name or number")
    label = as_text(value)
    if label is None or (separator and label.lower() in _MISSING):
        return None
    if whole := _WHOLE_WITH_ZEROS.fullmatch(label):
        return whole[1]
    return _BOOLEANS.get(label.lower(), label) if separator else label


def as_score(value: object, separator: str = "") -> float | None:
    if is_missing(value):
        return None
    if not isinstance(value, str | _NUMBER):
        raise ValueError("is not a number")
    spelled = unicodedata.normalize("NFKC", str(value)).strip().lower().replace("\N{MINUS SIGN}", "-")
    if spelled in ("", "na", "none", "-", *_MISSING):
        return None
    if separator != ";" and _MAYBE_THOUSANDS.fullmatch(spelled):
        raise ValueError(f"could mean {spelled.replace(',', '.')} or {spelled.replace(',', '')}")
    try:
        score = float(_BOOLEANS.get(spelled, spelled).replace(",", "."))
    except ValueError:
        raise ValueError("is not a number") from None
    if not math.isfinite(score):
        raise ValueError("is not a finite number")
    return score


def as_words(value: object) -> tuple[str, ...] | None:
    """Parse tokens or tags from a list, a list literal in one cell, or words separated by spaces."""
    if is_missing(value):
        return None
    if isinstance(value, str):
        value = _written_list(value.strip())
    elif isinstance(value, np.ndarray):
        value = value.tolist()
    if not isinstance(value, list | tuple) or not all(isinstance(word, str | _NUMBER) for word in value):
        raise ValueError("is not a list of words")
    return tuple(as_text(word) or str(word) for word in value) or None


def _written_list(cell: str) -> object:
    if not (cell.startswith("[") and cell.endswith("]")) or _LIST_ITEM.sub("", cell[1:-1]).strip(", \n"):
        if cell.startswith(("['", '["')):
            raise ValueError("is not a complete list of words")
        return cell.split()
    try:
        return json.loads(cell)
    except ValueError:
        pass
    try:  # Item by item, because NumPy writes no commas and Python would join ['a' 'b'] into one word.
        return [ast.literal_eval(item) for item in _LIST_ITEM.findall(cell)]
    except SyntaxError:
        raise ValueError("is not a list of words") from None
