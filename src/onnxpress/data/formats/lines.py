"""The lines of a text file, however it was encoded and whichever line ends it has."""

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
# Known only to be refused: a few accents do not tell code pages apart, and a wrong guess would change the text.
_REFUSED = ("cp1250", "cp1251", "cp1253", "cp1254", "cp1255", "cp1256", "cp874", "cp932", "cp949", "gb18030", "big5")
_LEAST_SHARE = 0.25  # of the best guess's confidence
_UTF8_AS_WESTERN = re.compile("\xc3[\xa0-\xbf]|\xe2\u20ac")  # an accent or a curly quote, where two files were joined
_BINARY = re.compile("[\x00-\x02]")


def read_lines(path: Path, notes: list[str], max_line: int = MAX_LINE) -> Generator[str, None, None]:
    """Each line, ending in "\\n" if it has an end."""
    encoding = _encoding(path)
    if encoding == _WESTERN:
        notes.append(f"{path.name} is not UTF-8 and was read as Windows-1252. If that is wrong, save it as UTF-8.")
    number = 0
    with path.open(encoding=encoding) as file:
        try:
            while line := file.readline(max_line + 1):
                number += 1
                if _BINARY.search(line):
                    raise OnnxpressError(f"{path.name}, line {number}: this is binary data. Give a UTF-8 text file.")
                if encoding == _WESTERN and _UTF8_AS_WESTERN.search(line):
                    raise UnicodeError
                if len(line) > max_line and not line.endswith("\n"):
                    raise OnnxpressError(
                        f"{path.name}, line {number}: the line has more than {max_line:,} characters. "
                        "Put one sample on each line, and shorten very long ones."
                    )
                yield line.lstrip("\ufeff")  # Files that were joined keep their byte-order marks.
        except UnicodeError:
            raise OnnxpressError(
                f"{path.name} is damaged, binary or in more than one encoding: not all of it is {encoding.upper()}. "
                "Save it as UTF-8 text."
            ) from None


def plain_rows(path: Path, notes: list[str]) -> Iterator[Row]:
    all_have_tabs, blank, between_texts = True, 0, 0
    for number, line in enumerate(read_lines(path, notes), 1):
        if text := line.strip():
            all_have_tabs &= "\t" in text
            between_texts = blank
            yield Row(f"{path.name}, line {number}", None, (line.removesuffix("\n"),))
        else:
            blank += 1
    if between_texts:
        notes.append(f"Blank lines between the texts of {path.name} are no rows: {between_texts:,} were skipped.")
    if all_have_tabs:
        notes.append(f"Each line of {path.name} was read whole, tabs included. If it has columns, add a header row.")


def _encoding(path: Path) -> str:
    with path.open("rb") as file:
        first = file.read(_BLOCK)
        file.seek(0)
        # ASCII tells nothing, and a large file's first accent may come late.
        block = next((block for block in iter(functools.partial(file.read, _BLOCK), b"") if not block.isascii()), first)
        block += file.read(_BLOCK)  # the accent may be in the block's last byte
    guesses = chardet.detect_all(
        block, ignore_threshold=True, max_bytes=_EXAMINED, compat_names=False, include_encodings=(*_READ, *_REFUSED)
    )
    for guess in guesses:
        encoding = guess["encoding"] or "utf-8"  # None for control characters, such as a terminal's colours
        if encoding in _READ and guess["confidence"] >= _LEAST_SHARE * guesses[0]["confidence"]:
            return encoding
    raise OnnxpressError(f"{path.name} is not UTF-8, and looks like {guesses[0]['encoding']}. Save it as UTF-8.")
