"""Validate and normalize the arguments that Python callers and the command line give."""

from __future__ import annotations

import json
import math
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from onnxpress.errors import OnnxpressError, check_range

PathLike = str | os.PathLike[str]
Names = str | Iterable[str]  # one name, a comma-separated string, or several names
Numbers = int | str | Iterable[int]  # one number, a comma-separated string, or several numbers
ColumnNames = Mapping[str, str] | Names  # a mapping from role to column name, or ROLE=NAME strings

_UNITS = {"": 10**6, "b": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


def as_path(path: PathLike) -> Path:
    if not isinstance(path, str | os.PathLike):
        raise OnnxpressError(f"A path is needed, not an object of the type {type(path).__name__}. Save it to a file.")
    if not os.fspath(path):
        raise OnnxpressError("A path is empty. Give the name of a file or folder.")
    return Path(path).expanduser()


def as_names(names: Names) -> tuple[str, ...]:
    return tuple(name.strip() for name in names.split(",")) if isinstance(names, str) else tuple(names)


def as_providers(providers: Names) -> tuple[str, ...]:
    """Flatten provider names from a flag that may be both repeated and comma-separated."""
    return tuple(name for given in as_patterns(providers) for name in as_names(given))


def as_numbers(numbers: Numbers, flag: str, most: int) -> list[int]:
    """Parse integers from 1 to `most`, and return them sorted and without duplicates."""
    items = numbers.split(",") if isinstance(numbers, str) else numbers if isinstance(numbers, Iterable) else [numbers]
    try:
        found = sorted({int(str(item)) for item in items})
    except ValueError:
        found = []
    if not found:
        raise OnnxpressError(f"{flag} takes whole numbers parted by commas, not {numbers!r}.")
    for number in found:
        check_range(number, flag, 1, most)
    return found


def as_columns(columns: ColumnNames | None) -> dict[str, str]:
    if columns is None or isinstance(columns, Mapping):
        return dict(columns or {})
    found = {}
    for column in as_patterns(columns):
        role, equals, name = str(column).partition("=")
        if not equals:
            raise OnnxpressError(f"--column takes ROLE=NAME, as in text={column}.")
        found[role.strip()] = name
    return found


def as_json_object(given: Mapping[str, Any] | str, flag: str, example: str = '{"name": "value"}') -> dict[str, Any]:
    try:
        parsed = json.loads(given) if isinstance(given, str) else given
    except (ValueError, RecursionError) as error:
        raise OnnxpressError(f"{flag} is not JSON ({error}). Write it as in {flag} '{example}'.") from None
    if not isinstance(parsed, Mapping) or not all(isinstance(name, str) for name in parsed):
        raise OnnxpressError(f"{flag} takes a JSON object of names with their values, as in {flag} '{example}'.")
    return dict(parsed)


def as_model_name(model: PathLike) -> str:
    """Return a Hub id or a path as a string, with a leading tilde expanded."""
    return os.path.expanduser(model)  # noqa: PTH111 (a Path would respell a Hub id on Windows)


def as_tokens(tokens: Names) -> tuple[str, ...]:
    """Split a string on commas without stripping, since a space may be part of a token."""
    return tuple(tokens.split(",") if isinstance(tokens, str) else tokens)


def as_patterns(patterns: Names) -> tuple[str, ...]:
    return (patterns,) if isinstance(patterns, str) else tuple(patterns)


def as_bytes(size: float | str, flag: str) -> int:
    """Parse a size. A number is in bytes, and a string is in megabytes unless it has a unit."""
    if isinstance(size, int | float) and 0 <= size < math.inf:
        return int(size)
    found = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([kmg]i?)b?|(b))?", str(size).strip().lower())
    if found is None:
        raise OnnxpressError(f"{flag} takes a size such as 300MB or 2GB, not {size!r}.")
    return int(float(found[1]) * _UNITS[found[2] or found[3] or ""])


def flag_of(keyword: str) -> str:
    return f"--{keyword.replace('_', '-')}"
