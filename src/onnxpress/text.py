"""Make a user's text safe to show, in a terminal or on a page."""

from __future__ import annotations

import re

# Control characters move the cursor or talk to the terminal, and YAML refuses them. Direction marks reorder what
# follows them. UTF-8 cannot hold a lone surrogate.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Escape unsafe characters, including newlines and tabs, so that the text stays on one line."""
    return _UNSAFE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


def printable_lines(text: str) -> str:
    """Escape unsafe characters, but keep newlines and tabs."""
    return _UNSAFE.sub(lambda found: found[0] if found[0] in "\t\n" else printable(found[0]), text)


def shortened(text: str, width: int, mark: str = "...") -> str:
    return text if len(text) <= width else text[: width - len(mark)] + mark
