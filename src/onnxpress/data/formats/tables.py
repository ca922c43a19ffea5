"""Read tables: CSV and TSV as spreadsheets and scripts write them, and Parquet."""

from __future__ import annotations

import contextlib
import csv
import itertools
import re
from collections.abc import Generator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from onnxpress.data.columns import known_keys, name_key
from onnxpress.data.formats.lines import MAX_LINE, read_lines
from onnxpress.data.rows import Row
from onnxpress.errors import OnnxpressError, first_line

HEADER_WITHIN_LINES = 30
_ROWS_THAT_TELL_A_HEADER = 100
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\0"  # for a table of one column, whose commas are text; no line can hold it
_SEPARATOR_LINE = re.compile(r'"?sep=([^\w"\n])"?[,;\t ]*[\r\n]*', re.IGNORECASE)

_LABEL_WORDS, _LABEL_CHARACTERS = 2, 24
# A cell that looks like data, not a column name: a number, a sentence, three or more words, or 40 or more characters.
_VALUE = re.compile(r"[-+]?[\d.,]+|.*[.?!\u3002\uff01\uff1f]|\S+\s+\S+\s+\S.*|.{40,}", re.DOTALL)
_Record = tuple[int, Sequence[str]]  # the number of its first line, and its cells


@dataclass(frozen=True)
class _Header:
    index: int  # of its line, from 0
    separator: str
    names: tuple[str, ...]
    known: int  # how many of the names could have a role
    is_spaced: bool = False  # a space follows each separator, and is no part of the value


def is_table(path: Path, known: frozenset[str]) -> bool:
    """Whether a .txt file has a header and tabs, as Excel's "Text" formats do."""
    header = _find_header(path, known)
    return header is not None and header.known > 0 and header.separator == "\t"


def table_rows(path: Path, given: Mapping[str, str], notes: list[str]) -> Iterator[Row]:
    header = _find_header(path, known_keys(given))
    if header is None:
        return
    if header.index:
        notes.append(f"The header of {path.name} is on line {header.index + 1}; what is above it was skipped.")
    width, repeats, short, first_short = len(header.names), 0, 0, 0
    quoted = header.separator != "\t" or _follows_quoting(path, header)
    if not {name_key(name) for name in given.values() if name}.intersection(map(name_key, header.names)):
        _refuse_values_as_header(path, header, quoted)
    for number, cells in _with_empty_cells(_records(path, header, quoted, notes), width):
        where = f"{path.name}, line {number}"
        if width > 1 and tuple(map(str.strip, cells[:width])) == header.names:
            repeats += 1
        elif any(map(str.strip, cells[width:])):
            fault = (
                f"{where}: there are {len(cells)} fields, but the header on line {header.index + 1} has {width}. "
                f"Name every column, and put double quotes around values that contain {header.separator!r}."
            )
            # Only the first and the last field are sure to be in their columns, and one of them may be the id.
            yield Row(where, header.names, (cells[0], *[None] * (width - 2), cells[-1]), header.separator, fault)
        else:
            if len(cells) < width:
                short, first_short = short + 1, first_short or number
            yield Row(where, header.names, cells, header.separator)
    if repeats:
        notes.append(
            f"Lines of {path.name} that repeat its header, as where files were joined, were skipped: {repeats:,}."
        )
    if short:
        notes.append(
            f"Rows with fewer fields than the header: {short:,} (first: {path.name}, line {first_short}). "
            "Their last columns were taken as empty."
        )


def _with_empty_cells(records: Iterator[_Record], width: int) -> Iterator[_Record]:
    """Drop blank lines, except between the rows of a one-column table, where Excel saves an empty cell as one."""
    blanks = range(0)
    for number, cells in records:
        if len(cells) > 1 or (cells and (width == 1 or cells[0].strip())):
            yield from ((blank, [""]) for blank in blanks)
            yield number, cells
            blanks = range(0)
        elif width == 1:
            blanks = range(blanks.start if blanks else number, number + 1)


def _refuse_values_as_header(path: Path, header: _Header, quoted: bool) -> None:
    with contextlib.closing(_records(path, header, quoted, [])) as records:
        first = [cells for _, cells in itertools.islice(records, _ROWS_THAT_TELL_A_HEADER)]
    rows = [cells for cells in first if tuple(map(str.strip, cells[: len(header.names)])) != header.names]
    if label := _label_in_header(header.names, rows):
        raise OnnxpressError(
            f"{path.name}, line {header.index + 1}: {label!r} looks like a label in a row of values, and not like the "
            "name of a column. Add a header row, such as text,label. If that line is the header, confirm it with "
            f"--column ROLE={label}, where ROLE is what the column holds, such as text."
        )


def _find_header(path: Path, known: frozenset[str]) -> _Header | None:
    """Find the header: the first line with known column names that fits the lines below it, or else the first line."""
    with contextlib.closing(read_lines(path, [])) as lines:
        filled = ((index, line) for index, line in enumerate(lines) if line.strip(f'{_SEPARATORS}" \r\n'))
        top = list(itertools.islice(filled, HEADER_WITHIN_LINES))
    separators = _SEPARATORS
    if top and (declared := _SEPARATOR_LINE.fullmatch(top[0][1])):
        separators, top = declared[1], top[1:]
    candidates = [header for separator in separators for header in _candidates(top, separator, known)]
    return max(
        candidates,
        key=lambda one: (one.known > 0, _is_regular(one, top), -one.index, one.known, len(one.names)),
        default=None,
    )


def _candidates(top: Sequence[tuple[int, str]], separator: str, known: frozenset[str]) -> Iterator[_Header]:
    """Yield possible headers. A later line counts only if it is wider than the title above, or follows a blank line."""
    widest_above, above = 0, -1
    for index, line in top:
        cells = _names(line, separator)
        # Unnamed columns at the end would hide the overflow of a value with an unquoted separator.
        names = cells[: max((place + 1 for place, name in enumerate(cells) if name), default=0)]
        count = len(known.intersection(map(name_key, names)))
        if above < 0 or (count and (len(names) > widest_above or index > above + 1)):
            is_spaced = separator != " " and f"{separator} " in line
            yield _Header(index, separator if len(cells) > 1 else _NO_SEPARATOR, names, count, is_spaced)
            if count > 1 or (count and len(names) > 1 and above < 0 and top[1:2] and top[1][0] == index + 1):
                return
        widest_above, above = max(widest_above, len(names)), index


def _is_regular(header: _Header, top: Sequence[tuple[int, str]]) -> bool:
    """Whether most lines below have as many fields, which tells a header from a title such as "Review"."""
    width, *below = (len(_names(line, header.separator)) for index, line in top if index >= header.index)
    return len(header.names) > 1 and below.count(width) > max(len(top) // 3, len(below) * 3 // 4)


def _names(line: str, separator: str) -> tuple[str, ...]:
    try:
        return tuple(map(str.strip, next(csv.reader([line], delimiter=separator, skipinitialspace=separator != " "))))
    except csv.Error:  # too long to be a header
        return ()


def _follows_quoting(path: Path, header: _Header) -> bool:
    """Whether a TSV file is quoted as CSV is. Spreadsheets quote, but in many data sets a quotation mark is text."""
    try:
        records = _records(path, header, True, [])
        return not any("\n" in cell and "\t" in cell for _, cells in records for cell in cells)
    except _QuotingError:
        return False


class _QuotingError(OnnxpressError):
    pass


def _records(path: Path, header: _Header, quoted: bool, notes: list[str]) -> Generator[_Record]:
    """Yield the line number and the cells of each record below the header."""
    reader = csv.reader(
        itertools.islice(read_lines(path, notes), header.index + 1, None),
        delimiter=header.separator,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=header.is_spaced,
        strict=True,
    )
    while True:
        number = header.index + 2 + reader.line_num
        usual_limit = csv.field_size_limit(MAX_LINE)  # The limit belongs to the whole process, so put it back.
        try:
            cells = next(reader, None)
        except csv.Error as error:
            cause = (
                f"a quoted value is not closed within {MAX_LINE:,} characters"
                if "limit" in str(error)
                else "a value holds a carriage return"
                if "new-line" in str(error)
                else "a quoted value is not closed, or goes on after its closing quote"
            )
            raise _QuotingError(
                f'{path.name}, line {number}: {cause}. Quote the whole value, and write each " inside it as "".'
            ) from None
        finally:
            csv.field_size_limit(usual_limit)
        if cells is None:
            return
        yield number, cells


def _label_in_header(names: Sequence[str], rows: Sequence[Sequence[str]]) -> str | None:
    """Return a header cell that the `rows` below show to be a label, as "question" can be in a file with no header."""
    known = known_keys({})
    usual = [place for place, name in enumerate(names) if name_key(name) in known]
    others = [place for place, name in enumerate(names) if name and place not in usual]
    if not others:
        return None
    has_value = any(_VALUE.fullmatch(names[place]) for place in others)
    has_texts = not all(_are_labels(_column(rows, place)) for place in others)
    for place in usual:
        cells = _column(rows, place)
        if not cells or not _are_labels(cells):
            continue
        keys = set(map(name_key, cells))
        if name_key(names[place]) in keys:
            return names[place]
        # Two usual column names in one row mean that it is a header.
        if len(usual) == 1 and (has_value or (has_texts and len(keys) < len(cells))):
            return names[place]
    return None


def _column(rows: Sequence[Sequence[str]], place: int) -> list[str]:
    return [cell for row in rows if place < len(row) and (cell := row[place].strip())]


def _are_labels(cells: Sequence[str]) -> bool:
    return all(len(cell) <= _LABEL_CHARACTERS and len(cell.split()) <= _LABEL_WORDS for cell in cells)


def parquet_rows(path: Path, known: frozenset[str]) -> Iterator[Row]:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise OnnxpressError(f"Reading {path.name} needs pyarrow. Run: pip install pyarrow") from None
    try:
        with pyarrow.parquet.ParquetFile(path, buffer_size=1 << 20, pre_buffer=False) as file:
            names = tuple(file.schema_arrow.names)
            # Other columns, such as embeddings, can be most of the file.
            wanted = [name for name in names if name_key(name) in known] or list(names[:1])
            number = 0
            for batch in file.iter_batches(batch_size=128, columns=wanted, use_threads=False):
                for record in batch.to_pylist():
                    number += 1
                    yield Row(f"{path.name}, row {number}", names, [record.get(name) for name in names])
    except (pyarrow.ArrowException, OSError, ValueError, OverflowError) as error:
        raise OnnxpressError(
            f"{path.name} cannot be read as Parquet ({first_line(error)}). Download or write it again."
        ) from None
