"""The lines of a text file, however it was encoded and whichever line ends it has."""

from __future__ import annotations

import codecs
import contextlib
import re
from collections.abc import Generator, Iterator
from pathlib import Path

from onnxpress.errors import OnnxpressError
from onnxpress.samples.row import Row

MAX_LINE = 1_000_000  # characters
_NOT_UTF8 = re.compile("[\udc80-\udcff]")  # how "surrogateescape" keeps such bytes
# Western text has an accent here and there. A long run is another script, and valid UTF-8 beside one is damage.
_NOT_WESTERN = re.compile("[\udc80-\udcff]{5}|[^\x00-\x7f\udc80-\udcff]")
_FENCE = re.compile(r"```\w*\s*")
_BINARY = re.compile("[\x00-\x02]")


def read_lines(path: Path, notes: list[str], max_line: int = MAX_LINE) -> Generator[str, None, None]:
    """Each line, ending in "\\n" if it has an end."""
    encoding = _encoding(path)
    number = 0
    with path.open(encoding=encoding, errors="surrogateescape" if encoding == "utf-8-sig" else "strict") as file:
        try:
            while line := file.readline(max_line + 1):
                number += 1
                if _BINARY.search(line):
                    raise OnnxpressError(f"{path.name}, line {number}: this is binary data. Give a UTF-8 text file.")
                if len(line) > max_line and not line.endswith("\n"):
                    raise OnnxpressError(
                        f"{path.name}, line {number}: the line has more than {max_line:,} characters. "
                        "Put one sample on each line, and shorten very long ones."
                    )
                # Files that were joined keep their byte-order marks, and DOS tools end a file with Ctrl-Z.
                line = line.lstrip("\ufeff").removesuffix("\x1a")
                if _FENCE.fullmatch(line):  # The data was pasted from Markdown.
                    line = "\n"
                yield _as_western(line, path, number, notes) if _NOT_UTF8.search(line) else line
        except UnicodeError:
            raise OnnxpressError(
                f"{path.name} starts as {encoding.upper()} but is damaged. Save it as UTF-8."
            ) from None


def plain_rows(path: Path, notes: list[str]) -> Iterator[Row]:
    all_have_tabs = True
    for number, line in enumerate(read_lines(path, notes), 1):
        if text := line.strip():
            all_have_tabs &= "\t" in text
            yield Row(f"{path.name}, line {number}", None, (text,))
    if all_have_tabs:
        notes.append(f"Each line of {path.name} was read whole, tabs included. If it has columns, add a header row.")


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        start = file.read(4)
    if start in (codecs.BOM_UTF32_LE, codecs.BOM_UTF32_BE):
        return "utf-32"
    if start[:2] in (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE):
        return "utf-16"
    zeros = tuple(place for place, byte in enumerate(start) if byte == 0)
    return "utf-16-le" if zeros == (1, 3) else "utf-16-be" if zeros == (0, 2) else "utf-8-sig"


def _as_western(line: str, path: Path, number: int, notes: list[str]) -> str:
    if not _NOT_WESTERN.search(line):
        with contextlib.suppress(UnicodeDecodeError):
            western = line.encode("utf-8", "surrogateescape").decode("cp1252")
            note = f"{path.name} is not UTF-8 and was read as Windows-1252. If that is wrong, save it as UTF-8."
            if note not in notes:
                notes.append(note)
            return western
    raise OnnxpressError(f"{path.name}, line {number}: the text is neither UTF-8 nor Windows-1252. Save it as UTF-8.")
