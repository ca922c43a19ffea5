"""Stream predictions to a file: JSON Lines, CSV, Parquet or one NumPy array."""

from __future__ import annotations

import csv
import functools
import itertools
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from onnxpress.answer_kinds import KINDS, AnswerKind, filled
from onnxpress.data.ids import id_column_type, kinds_of_id, plain_id, text_id
from onnxpress.errors import OnnxpressError
from onnxpress.json_files import strict_json
from onnxpress.results import Prediction

_FORMULA = re.compile(
    r"\s*[=+\-@\uff1d\uff0b\uff0d\uff20]|[\t\r\n]"
)  # the start of a cell that a spreadsheet would evaluate as a formula
_NUMBER = re.compile(r"[-+]?\d+(\.\d+)?")
_ROW_GROUP = 2048
_GUARDED_IDS = (
    "Some ids start as a spreadsheet's formulas do, and were written with a ' in front. A .jsonl or .parquet output "
    "keeps them unchanged."
)


@dataclass(frozen=True)
class OutputRow:
    id: object
    prediction: Prediction | None
    error: str


Notes = dict[str, None]  # an ordered set of notes for the user
Writer = Callable[[Path, Iterator[OutputRow], Notes], None]


def writer_for(output: Path, kind: AnswerKind, id_kinds: Sequence[object] = ()) -> Writer:
    """Choose a writer by the suffix of `output`. `id_kinds` come from `kinds_of_id`, if the ids were read ahead."""
    suffix = output.suffix.lower()
    if suffix == ".npy" and not kind.is_array:
        raise OnnxpressError("A .npy file holds only an embedder's vectors or a ranker's scores. Write .jsonl instead.")
    writers: dict[str, Writer] = {
        ".jsonl": _write_lines,
        ".csv": _write_csv,
        ".parquet": functools.partial(_write_parquet, id_kinds=id_kinds),
        ".npy": lambda path, rows, notes: _write_array(path, rows, kind),
    }
    if suffix not in writers:
        raise OnnxpressError(f"The name of {output} does not tell its format. End it in one of: {', '.join(writers)}.")
    return writers[suffix]


def _records(rows: Iterator[OutputRow]) -> tuple[list[str], Iterator[dict[str, Any]]]:
    """Return the column names, which are taken from the first prediction, and a record for each row."""
    first, rows = _first_prediction(rows)
    names = ["id", *(name for name in _cells(first) if name != "truncated"), "truncated", "error"]

    def record(row: OutputRow) -> dict[str, Any]:
        values = _cells(row.prediction) if row.prediction else {}
        values |= {"id": plain_id(row.id), "error": row.error.encode(errors="replace").decode() or None}
        return {name: values.get(name) for name in names}

    return names, map(record, rows)


def _cells(prediction: Prediction) -> dict[str, Any]:
    return {name: cell for kind, value in filled(prediction) for name, cell in kind.cells(value).items()}


def _first_prediction(rows: Iterator[OutputRow]) -> tuple[Prediction, Iterator[OutputRow]]:
    """Peek at the first prediction, and return it with all the rows. `rows` must raise if every row fails."""
    leading = [next(rows)]
    while (first := leading[-1].prediction) is None:
        leading.append(next(rows))
    return first, itertools.chain(leading, rows)


def _write_lines(path: Path, rows: Iterator[OutputRow], notes: Notes) -> None:
    # backslashreplace writes a lone surrogate as an escape, which is valid inside a JSON string.
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="\n") as file:
        for record in _records(rows)[1]:
            file.write(strict_json(record | {"id": text_id(record["id"], notes)}, ensure_ascii=False) + "\n")


def _write_csv(path: Path, rows: Iterator[OutputRow], notes: Notes) -> None:
    names, records = _records(rows)
    with path.open("w", encoding="utf-8", errors="backslashreplace", newline="") as file:
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)  # a spreadsheet may also split at ; or a tab
        writer.writerow(names)
        for record in records:
            record["id"] = text_id(record["id"], notes)
            if _is_formula(record["id"]):
                notes[_GUARDED_IDS] = None
            writer.writerow(map(_cell, record.values()))


def _is_formula(value: object) -> bool:
    return isinstance(value, str) and bool(_FORMULA.match(value)) and not _NUMBER.fullmatch(value)


def _cell(value: object) -> object:
    if isinstance(value, tuple | list | dict):
        return strict_json(value, ensure_ascii=False)
    return f"'{value}" if _is_formula(value) else value


def _write_parquet(path: Path, rows: Iterator[OutputRow], notes: Notes, id_kinds: Sequence[object]) -> None:
    try:
        import pyarrow
        import pyarrow.parquet
    except ImportError:
        raise OnnxpressError(f"Writing {path.name} needs pyarrow. Run: pip install pyarrow") from None
    names, records = _records(rows)
    group = list(itertools.islice(records, _ROW_GROUP))
    kinds = kinds_of_id([*id_kinds, *(record["id"] for record in group)])
    if (id_type := id_column_type(pyarrow, kinds)) is None:
        notes["No Parquet type holds all the ids, so they were written as text. A .jsonl output keeps them."] = None
    # The types are stated, since the first rows may hold only empty lists.
    answers = [name for name in names if name in KINDS]
    types = {name: KINDS[name].arrow_type(pyarrow) for name in answers} | {"id": id_type}
    schema = pyarrow.schema([(name, types.get(name) or pyarrow.string()) for name in names])
    with pyarrow.parquet.ParquetWriter(path, schema) as writer:
        while group:
            if id_type and id_column_type(pyarrow, kinds_of_id([*kinds, *(r["id"] for r in group)])) != id_type:
                raise OnnxpressError("The later ids are of another type than the first ones. Make them all one type.")
            for record in group:
                if record["id"] is not None and (id_type is None or isinstance(record["id"], str)):
                    record["id"] = str(text_id(record["id"], notes)).encode(errors="backslashreplace").decode()
                record |= {name: KINDS[name].arrow_value(record[name]) for name in answers if record[name] is not None}
            writer.write_table(pyarrow.Table.from_pylist(group, schema))
            group = list(itertools.islice(records, _ROW_GROUP))


def _write_array(path: Path, rows: Iterator[OutputRow], kind: AnswerKind) -> None:
    """Write one float32 array. A row that failed is all NaN, so that the others keep their indices."""
    first, rows = _first_prediction(rows)
    missing, count = np.full(np.shape(kind.of(first)), np.nan, "<f4"), 0
    with path.open("wb") as file:

        def write_header() -> None:  # NumPy pads the header, so it can be rewritten in place
            header = {"descr": "<f4", "fortran_order": False, "shape": (count, *missing.shape)}
            np.lib.format.write_array_header_1_0(file, header)

        write_header()
        for row in rows:
            file.write((np.array(kind.of(row.prediction), "<f4") if row.prediction else missing).tobytes())
            count += 1
        file.seek(0)
        write_header()
