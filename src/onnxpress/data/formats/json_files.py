"""Read JSON and JSON Lines. Each is often saved with the other's suffix, so the content decides."""

from __future__ import annotations

import contextlib
import json
import re
from collections.abc import Iterator
from pathlib import Path

from onnxpress.data.formats.lines import MAX_LINE, read_lines
from onnxpress.data.rows import Row, document_rows, row_of, unreadable
from onnxpress.errors import OnnxpressError

MAX_WHOLE_BYTES = 50_000_000
_DECODER = json.JSONDecoder(strict=False)  # allows a raw tab inside a string
_SPACE = re.compile(r"\s*")
_OPENS_DOCUMENT = re.compile(r"\s*(\[\s*(\{|$)|\{\s*$)")


def json_rows(path: Path, notes: list[str]) -> Iterator[Row]:
    named_json = path.suffix.lower() == ".json"
    if path.stat().st_size <= MAX_WHOLE_BYTES:
        if named_json or _OPENS_DOCUMENT.match(_first_line(path, MAX_WHOLE_BYTES)):
            return _whole_rows(path, notes)
    elif named_json and not _starts_with_record(path):
        raise OnnxpressError(
            f"{path.name} is over {MAX_WHOLE_BYTES // 10**6} MB, the most that is parsed as one JSON value. "
            "Save it as JSON Lines, with one record on each line, which can have any size."
        )
    return _line_rows(path, notes)


def _first_line(path: Path, max_line: int) -> str:
    with contextlib.closing(read_lines(path, [], max_line)) as lines:
        return next(filter(str.strip, lines), "")


def _starts_with_record(path: Path) -> bool:
    try:
        return isinstance(_DECODER.decode(_first_line(path, MAX_LINE)), dict)
    except (OnnxpressError, ValueError, RecursionError):
        return False


def _line_rows(path: Path, notes: list[str]) -> Iterator[Row]:
    for number, line in enumerate(read_lines(path, notes), 1):
        where = f"{path.name}, line {number}"
        try:
            yield from [row_of(value, where) for _, value in _values(line.strip().removesuffix(","), path, number)]
        except OnnxpressError as error:
            yield unreadable(where, str(error))


def _whole_rows(path: Path, notes: list[str]) -> Iterator[Row]:
    values = list(_values("".join(read_lines(path, notes, MAX_WHOLE_BYTES)), path, 1))
    if len(values) == 1:
        return document_rows(values[0][1], path.name)
    return (row_of(value, f"{path.name}, line {number}") for number, value in values)


def _values(text: str, path: Path, number: int) -> Iterator[tuple[int, object]]:
    """Yield each JSON value in `text` with the number of its first line. `text` starts on line `number`."""
    first_number, start, end = number, 0, 0
    while (space := _SPACE.match(text, end)) and space.end() < len(text):
        number += text.count("\n", start, space.end())
        start = space.end()
        try:
            value, end = _DECODER.raw_decode(text, start)
        except json.JSONDecodeError as error:
            raise OnnxpressError(
                f"{path.name}, line {first_number + error.lineno - 1}, column {error.colno}: this is not valid JSON "
                f"({error.msg.removesuffix(' at')}). Correct it: JSON needs double quotes and closed brackets, "
                "and allows no comments or trailing commas."
            ) from None
        except (RecursionError, ValueError):
            raise OnnxpressError(
                f"{path.name}, line {number}: the JSON is nested too deeply or has a number with thousands of digits. "
                "Give flat records."
            ) from None
        yield number, value
