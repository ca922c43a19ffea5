"""A field's value as the type that its role needs. None means that it is empty; ValueError says what is wrong."""

from __future__ import annotations

import ast
import json
import math
import os
import re
import unicodedata
from collections.abc import Mapping
from decimal import Decimal
from pathlib import Path

import numpy as np
from PIL.Image import Image

from onnxpress.samples.audio import Recording, recording_of

_NUMBER = int | float | Decimal | np.number
_MISSING = ("n/a", "#n/a", "nan", "null", "\\n")  # as spreadsheets, pandas and databases write it
_BOOLEANS = {"true": "1", "false": "0"}
_WHOLE_WITH_ZEROS = re.compile(r"(-?\d+)(?:\.0+|,00?)")
_MAYBE_THOUSANDS = re.compile(r"[-+]?[1-9]\d{0,2},\d{3}")
_HALF_CHARACTER = re.compile("[\ud800-\udfff]")
_LIST_ITEM = re.compile(r"""'(?:[^'\\\n]|\\.)*'|"(?:[^"\\\n]|\\.)*"|-?\d+""")


def as_text(value: object) -> str | None:
    if isinstance(value, str):
        # JSON can hold half of an emoji, which tokenizers refuse.
        return (value if value.isascii() else _HALF_CHARACTER.sub("\ufffd", value)).strip() or None
    if _is_missing(value):
        return None
    if isinstance(value, _NUMBER):
        return str(value)
    raise ValueError("is not text")


def as_label(value: object, separator: str = "") -> str | None:
    if isinstance(value, bool | np.bool_):
        return str(int(value))
    if not isinstance(value, str | _NUMBER) and not _is_missing(value):
        raise ValueError("is not one name or number")
    label = as_text(value)
    if label is None or (separator and label.lower() in _MISSING):
        return None
    if whole := _WHOLE_WITH_ZEROS.fullmatch(label):
        return whole[1]
    return _BOOLEANS.get(label.lower(), label) if separator else label


def as_score(value: object, separator: str = "") -> float | None:
    if _is_missing(value):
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
    """Tokens or tags: a list, a list written out in one cell, or words with spaces between them."""
    if _is_missing(value):
        return None
    if isinstance(value, str):
        value = _written_list(value.strip())
    elif isinstance(value, np.ndarray):
        value = value.tolist()
    if not isinstance(value, list | tuple) or not all(isinstance(word, str | _NUMBER) for word in value):
        raise ValueError("is not a list of words")
    return tuple(as_text(word) or str(word) for word in value) or None


def as_image(value: object, folder: Path) -> Path | Image | bytes | None:
    return value if isinstance(value, Image) else _as_file(value, folder, "an image", "images")


def as_audio(value: object, folder: Path) -> Path | Recording | bytes | None:
    if isinstance(value, Mapping) and "array" in value:  # as Hugging Face data sets decode them
        return recording_of(value["array"], value.get("sampling_rate"))
    if isinstance(value, np.ndarray):
        raise ValueError('has no sampling rate, as {"array": ..., "sampling_rate": 16000} has')
    return _as_file(value, folder, "a recording", "recordings")


def _as_file(value: object, folder: Path, one: str, many: str) -> Path | bytes | None:
    if isinstance(value, Mapping) and ("bytes" in value or "path" in value):  # as Hugging Face data sets store them
        value = value.get("bytes") or value.get("path")
    if isinstance(value, bytes):
        return value or None
    if _is_missing(value):
        return None
    if isinstance(value, os.PathLike):
        return folder / os.fsdecode(value)
    if not isinstance(value, str):
        raise ValueError(f"is not {one} or the path of one")
    if value.lstrip().lower().startswith(("http://", "https://")):
        raise ValueError(f"is an address, and {many} are not downloaded")
    return folder / value.strip() if value.strip() else None


def _is_missing(value: object) -> bool:
    if isinstance(value, float | np.floating):
        return math.isnan(value)
    return value is None or type(value).__name__ == "NAType"  # pandas, which need not be installed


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
