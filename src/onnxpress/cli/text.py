"""Turning values into text that is safe to print."""

from __future__ import annotations

import re

# Control characters move the cursor or talk to the terminal, and the direction marks reorder what follows them.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


def printable(text: str) -> str:
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def shortened(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."
