"""The one error that onnxpress raises on purpose."""

from __future__ import annotations

from collections.abc import Iterable


class OnnxpressError(Exception):
    """Bad input or usage. The message names the cause and the way out; the command exits with status 2."""


def unknown_choice(what: str, given: object, known: Iterable[str]) -> OnnxpressError:
    return OnnxpressError(f"Unknown {what} {given!r}. Choose one of: {', '.join(known)}.")


def first_line(error: BaseException) -> str:
    """Another library's error, short enough to quote in ours."""
    lines = str(error).strip().splitlines()
    return lines[0][:400] if lines else type(error).__name__
