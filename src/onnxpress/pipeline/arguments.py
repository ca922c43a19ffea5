"""Arguments as Python callers and the command line give them, in the one form that the stages take."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable
from pathlib import Path

from onnxpress.errors import OnnxpressError

PathLike = str | os.PathLike[str]
Names = str | Iterable[str]  # one name, names parted by commas, or several

_UNITS = {"": 10**6, "b": 1, "k": 10**3, "m": 10**6, "g": 10**9, "ki": 2**10, "mi": 2**20, "gi": 2**30}


def as_path(path: PathLike) -> Path:
    if not os.fspath(path):
        raise OnnxpressError("A path is empty. Give the name of a file or folder.")
    return Path(path).expanduser()


def as_names(names: Names) -> tuple[str, ...]:
    return tuple(name.strip() for name in names.split(",")) if isinstance(names, str) else tuple(names)


def as_tokens(tokens: Names) -> tuple[str, ...]:
    """As `as_names`, but a space may be part of a token."""
    return tuple(tokens.split(",") if isinstance(tokens, str) else tokens)


def as_patterns(patterns: Names) -> tuple[str, ...]:
    return (patterns,) if isinstance(patterns, str) else tuple(patterns)


def as_bytes(size: int | str, flag: str) -> int:
    """An int counts bytes. A text has a unit, or counts megabytes."""
    if isinstance(size, int):
        return size
    found = re.fullmatch(r"(\d+(?:\.\d+)?)\s*(?:([kmg]i?)b?|(b))?", size.strip().lower())
    if found is None:
        raise OnnxpressError(f"{flag} takes a size such as 300MB or 2GB, not {size!r}.")
    return int(float(found[1]) * _UNITS[found[2] or found[3] or ""])


def check_range(value: float | None, flag: str, least: float, most: float) -> None:
    if value is not None and not least <= value <= most:
        raise OnnxpressError(f"{flag} must be between {least:g} and {most:g}, not {value:g}.")
