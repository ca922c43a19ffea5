"""Remove the user's paths from a bundle's config files, where libraries record what they loaded."""

from __future__ import annotations

import re
from pathlib import Path
from typing import Any

from onnxpress.json_files import read_json, write_json

HIDDEN = "<path>"
_START = r"(?:(?:~|\.\.?)[/\\]|[A-Za-z]:[/\\]|\\\\|file://|/(?=[^\s/]+/))"
# Within quotes, a path may have spaces.
_PATH = re.compile(rf"""(?<=["']){_START}[^"'\n]*(?=["'])|(?<![\w/:.<>)\]-]){_START}[^\s"']*""")
_NAMES_A_PLACE = re.compile(r"(?:.*_)?(?:path|dir|directory|file|folder)", re.IGNORECASE)
# A label such as "/Arts/Music", a token or a prompt only looks like a path, and the model needs it.
_MODELS_OWN = re.compile(r"id2label|label2id|prompts|chat_template|added_tokens_decoder|.*_tokens?")


def without_paths(text: str) -> str:
    return _PATH.sub(HIDDEN, text)


def remove_paths(bundle: Path) -> None:
    """Remove paths from every config file in `bundle`, whichever library or exporter wrote it."""
    for path in bundle.rglob("*config*.json"):
        stored = read_json(path)
        if (public := _without_places(stored)) != stored:
            write_json(path, public)


def _without_places(value: Any) -> Any:
    if isinstance(value, list):
        return [_without_places(item) for item in value]
    if isinstance(value, dict):
        return {
            key: item if _MODELS_OWN.fullmatch(key) else _without_places(item)
            for key, item in value.items()
            if not (isinstance(item, str) and _NAMES_A_PLACE.fullmatch(key))
        }
    if isinstance(value, str):
        return HIDDEN if _PATH.match(value) else without_paths(value)
    return value
