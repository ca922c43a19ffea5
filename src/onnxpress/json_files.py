"""The JSON files of a checkpoint and of a bundle."""

from __future__ import annotations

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
    """Names with their values, from a file that need not be there."""
    settings = read_json(path) if path.is_file() else {}
    if not isinstance(settings, dict):
        raise OnnxpressError(f"{path} does not hold settings by name. Fetch or save the model again.")
    return settings


def write_json(path: Path, content: object) -> None:
    """The same bytes on every system."""
    path.parent.mkdir(exist_ok=True)
    path.write_bytes(f"{json.dumps(content, indent=2)}\n".encode())
