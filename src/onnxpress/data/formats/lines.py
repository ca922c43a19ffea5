"""Read the lines of a text file, whatever its encoding and its line endings."""

from __future__ import annotations

import functools
import re
from collections.abc import Generator, Iterator
from pathlib import Path

import chardet

from onnxpress.data.rows import Row
from onnxpress.errors import OnnxpressError

MAX_LINE = 1_000_000  # characters
_BLOCK = 65_536  # bytes
_EXAMINED = 100_000  # less than two blocks, so that chardet sees that its last character may be cut in two
_WESTERN = "cp1252"
_READ = ("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", _WESTERN)
# Listed only to be refused: a few accents do not tell code pages apart, and a wrong guess would change the text.
_REFUSED = ("cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp874", "cp932", "cp949", "gb18030", "big5")
_LEAST_SHARE = 0.25  # of the best guess's confidence
_UTF8_AS_WESTERN = re.compile("\xc3[\xa0-\xbf]|\xe2\u20ac")  # a UTF-8 accent or curly quote, misread as cp1252
_BINARY = re.compile("[\x00-\x02]")
_UNDECODED = re.compile("[\udc80-\udcff]")  # what the surrogateescape handler makes of a byte that it cannot decode


def read_lines(path: Path, notes: list[str], max_line: int = MAX_LINE) -> Generator[str, None, None]:
    """Yield each line with its original ending, since a carriage return inside a value counts in its offsets."""
    encoding, number = _encoding(path), 0
    if encoding == _WESTERN:
        notes.append(f"{path.name} is not UTF-8 and was read as Windows-1252. If that is wrong, save it as UTF-8.")
    try:
        with path.open(encoding=encoding, errors="surrogateescape", newline="") as file:
            # A lone carriage return ends a line only in a file whose first line ends in one.
            ends_in_returns = file.readline(max_line).endswith("\r") and file.read(2) != "\r\n"
            file.seek(0)
            file.reconfigure(newline="" if ends_in_returns else "\n")
            while line := file.readline(max_line + 2):
                number += 1
                _refuse_unreadable(line, encoding, max_line, f"{path.name}, line {number}")
                yield line.lstrip("\ufeff")  # Files that were joined keep their byte-order marks.
    except UnicodeError:
        raise OnnxpressError(
            f"{path.name} is damaged after line {number}: not all of it is {encoding.upper()}. Save it as UTF-8 text."
        ) from None


def _refuse_unreadable(line: str, encoding: str, max_line: int, where: str) -> None:
    if _BINARY.search(line):
        raise OnnxpressError(f"{where}: this is binary data. Give a UTF-8 text file.")
    if not line.isascii() and (_UNDECODED.search(line) or (encoding == _WESTERN and _UTF8_AS_WESTERN.search(line))):
        raise OnnxpressError(
            f"{where}: this is not {encoding.upper()} like the rest, so the file is damaged or in more than one "
            "encoding. Correct that line, or save the file as UTF-8."
        )
    if len(line) > max_line and len(line.rstrip("\r\n")) > max_line:
        raise OnnxpressError(
            f"{where}: the line has more than {max_line:,} characters. Put one sample on each line, and shorten very "
            "long ones."
        )


def plain_rows(path: Path, notes: list[str]) -> Iterator[Row]:
    """Yield a row for each line up to the last text. Blank lines are empty rows, so that rows match line numbers."""
    all_have_tabs, last = True, 0
    for number, line in enumerate(read_lines(path, notes), 1):
        if text := line.strip():
            all_have_tabs &= "\t" in text
            yield from (Row(f"{path.name}, line {blank}", None, ("",)) for blank in range(last + 1, number))
            yield Row(f"{path.name}, line {number}", None, (line.rstrip("\r\n"),))
            last = number
    if all_have_tabs:
        notes.append(f"Each line of {path.name} was read whole, tabs included. If it has columns, add a header row.")


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        first = file.read(_BLOCK)
        file.seek(0)
        # ASCII tells nothing, and a large file's first accent may come late.
        block = next((block for block in iter(functools.partial(file.read, _BLOCK), b"") if not block.isascii()), first)
        block += file.read(_BLOCK)  # the accent may be in the block's last byte
    text = block.decode("utf-8", "replace")
    # One bad byte rules UTF-8 out for chardet. In any other encoding, far fewer accents would be valid than not.
    if 0 < 2 * text.count("\ufffd") <= len(text) - len(text.encode("ascii", "ignore")) and "\0" not in text:
        return "utf-8"
    guesses = chardet.detect_all(
        block, ignore_threshold=True, max_bytes=_EXAMINED, compat_names=False, include_encodings=(*_READ, *_REFUSED)
    )
    for guess in guesses:
        encoding = guess["encoding"] or "utf-8"  # None for control characters, such as a terminal's colours
        if encoding in _READ and guess["confidence"] >= _LEAST_SHARE * guesses[0]["confidence"]:
            return encoding
    raise OnnxpressError(f"{path.name} is not UTF-8, and looks like {guesses[0]['encoding']}. Save it as UTF-8.")
