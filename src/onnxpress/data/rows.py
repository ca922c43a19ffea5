"""The row that every format yields, and how to get rows from JSON documents and Python objects."""

from __future__ import annotations

import re
import reprlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnxpress.data.columns import name_key
from onnxpress.errors import OnnxpressError

DataSource = Path | Iterable[object]  # the user's data, once it is validated
_LIST = (list, tuple, np.ndarray)


@dataclass(slots=True)
class Row:
    """One row of data, before its columns have roles."""

    where: str  # for messages: "reviews.csv, line 7"
    names: tuple[str, ...] | None  # None for a bare text, pair or image
    values: Sequence[object]
    separator: str = ""  # set for CSV and TSV, where numbers, booleans and lists are spelled as text
    fault: str = ""  # why the row cannot be read, starting with `where`; later rows are not affected
    file: Path | None = None  # if the row is an image or a recording on disk, its path inside its folder

    def place(self, number: int) -> str:
        """Return the row's position, such as "line 7". A folder's rows have none, so they are "file `number`"."""
        found = re.search(r", ((?:line|item|row) \d+)$", self.where)
        return found[1] if found else f"file {number}"


def row_of(item: Any, where: str) -> Row:
    """Convert a JSON value or a Python object to a row."""
    if isinstance(item, tuple) and hasattr(item, "_asdict"):
        item = item._asdict()
    if isinstance(item, Mapping):
        return Row(where, tuple(map(str, item)), tuple(item.values()))
    if not isinstance(item, list | tuple):
        return Row(where, None, (item,))
    if len(item) > 2 or not all(isinstance(part, str | None) for part in item):
        example = '{"text": "...", "label": 1}'
        return unreadable(
            where, f"{where}: {shown(item)} is not a pair of texts. Give a record with named fields, such as {example}."
        )
    return Row(where, None, tuple(item))


def unreadable(where: str, fault: str) -> Row:
    return Row(where, None, (), fault=fault)


def shown(value: object) -> str:
    return reprlib.repr(value)


def object_rows(data: Any) -> Iterator[Row]:
    if isinstance(data, Mapping):
        return document_rows(data, "The data")
    if hasattr(data, "itertuples"):  # Iterating over a pandas table gives the names of its columns.
        return _named_rows(data.columns, data.itertuples(index=False, name=None), "The data")
    if hasattr(data, "iter_rows"):  # Polars gives the columns themselves.
        return _named_rows(data.columns, data.iter_rows(), "The data")
    return _item_rows(data, "The data")


def document_rows(document: object, origin: str) -> Iterator[Row]:
    if isinstance(document, list):
        return _item_rows(document, origin)
    if not isinstance(document, Mapping):
        raise OnnxpressError(f"{origin} holds only {shown(document)}. Give a list of records or of texts.")
    lists = {name: value for name, value in document.items() if isinstance(value, _LIST) and np.iterable(value)}
    of_records = [name for name, items in lists.items() if len(items) and isinstance(items[0], Mapping)]
    if len(of_records) > 1:
        raise OnnxpressError(f"{origin} holds several lists of records: {shown(of_records)}. Give only one of them.")
    if of_records:
        return _item_rows(lists[of_records[0]], origin)
    if lists.keys() >= {"columns", "data"} and all(isinstance(row, _LIST) for row in lists["data"]):
        return _named_rows(lists["columns"], lists["data"], origin)  # pandas, orient="split"
    if document and all(isinstance(column, Mapping) for column in document.values()):
        return _nested_rows(document, origin)
    if not lists or _is_one_sentence(lists):
        return iter([row_of(document, origin)] if document else [])
    if len({len(column) for column in lists.values()}) > 1:
        lengths = {name: len(column) for name, column in lists.items()}
        raise OnnxpressError(f"{origin} has columns of different lengths: {shown(lengths)}. Make them equally long.")
    return _named_rows(lists, zip(*lists.values(), strict=True), origin)


def _is_one_sentence(lists: Mapping[Any, Any]) -> bool:
    """Whether `lists` has a list of words under "tokens", which is then one record's field and not a column."""
    tokens = next((items for name, items in lists.items() if name_key(str(name)) == "tokens"), ())
    return len(tokens) > 0 and all(isinstance(word, str) and " " not in word for word in tokens)


def _nested_rows(document: Mapping[Any, Mapping[Any, object]], origin: str) -> Iterator[Row]:
    """Read a mapping of mappings: columns keyed by row number, as pandas writes them, or else records keyed by id."""
    keys = dict.fromkeys(key for inner in document.values() for key in inner)
    if not all(str(key).isdigit() for key in keys):
        return _item_rows(document.values(), origin)
    return _named_rows(document, ([column.get(key) for column in document.values()] for key in keys), origin)


def _item_rows(items: Iterable[object], origin: str) -> Iterator[Row]:
    return (row_of(item, f"{origin}, item {number}") for number, item in enumerate(items, 1))


def _named_rows(names: Iterable[object], rows: Iterable[Iterable[object]], origin: str) -> Iterator[Row]:
    header = tuple(map(str, names))
    return (Row(f"{origin}, row {number}", header, tuple(row)) for number, row in enumerate(rows, 1))
