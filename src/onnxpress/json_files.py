"""Read and write JSON: the files of a checkpoint and of a bundle, and results."""

from __future__ import annotations

import dataclasses
import json
from pathlib import Path
from typing import Any

from onnxpress.errors import OnnxpressError, first_line


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise OnnxpressError(f"Cannot read {path}: {first_line(error)}. Fetch or save the model again.") from error


def read_settings(path: Path) -> dict[str, Any]:
    """Read a JSON object from a file, or return an empty dict if the file is missing."""
    settings = read_json(path) if path.is_file() else {}
    if not isinstance(settings, dict):
        raise OnnxpressError(f"{path} does not hold settings by name. Fetch or save the model again.")
    return settings


def write_json(path: Path, content: object) -> None:
    """Write indented JSON with LF line endings, so that the bytes are the same on every system."""
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(f"{json.dumps(content, indent=2)}\n".encode())


def strict_json(content: object, ensure_ascii: bool = True) -> str:
    """Serialize to valid JSON. NaN and infinity become null, a dataclass its fields, and any other object a string."""
    try:
        return json.dumps(content, ensure_ascii=ensure_ascii, allow_nan=False, default=_plain)
    except ValueError:
        finite = json.loads(json.dumps(content, default=_plain), parse_constant=lambda name: None)
        return json.dumps(finite, ensure_ascii=ensure_ascii)


def _plain(value: object) -> object:
    return vars(value) if dataclasses.is_dataclass(value) else str(value)
