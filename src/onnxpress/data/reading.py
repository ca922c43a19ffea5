"""Read the user's data, in any supported form, as a set of samples."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral
from pathlib import Path
from typing import Any

from onnxpress.data.beir import is_beir, read_beir
from onnxpress.data.columns import given_columns, known_keys, names_a_search, with_relevance
from onnxpress.data.corpus import corpus_of_pairs, document_sample
from onnxpress.data.formats.feeds import choose_given_feeds, choose_npz_feeds
from onnxpress.data.formats.folders import image_rows, recording_rows
from onnxpress.data.formats.json_files import json_rows
from onnxpress.data.formats.lines import plain_rows
from onnxpress.data.formats.recognition import Format, format_of
from onnxpress.data.formats.tables import is_table, parquet_rows, table_rows
from onnxpress.data.records import RecordReader, choose
from onnxpress.data.rows import Row, object_rows, shown
from onnxpress.errors import OnnxpressError, first_line
from onnxpress.runtime.sample import OUR_ORIGINS, PAIRS, Columns, Kind, Sample, SampleSet

Data = str | os.PathLike[str] | Iterable[object]


def read_samples(data: Data, wanted: Columns, columns: Mapping[str, str], limit: int) -> SampleSet:
    """At most `limit` samples from a file, a folder or an iterable: the same ones each time, in the data's order."""
    if isinstance(limit, bool) or not isinstance(limit, Integral) or limit < 1:
        raise OnnxpressError(f"The number of samples (--samples) must be a whole number from 1 up, not {limit!r}.")
    given = given_columns(columns, wanted)
    if wanted.kind is Kind.FEED and given:
        raise OnnxpressError("Arrays are matched to the graph's inputs by their names. Leave out --column.")
    notes: list[str] = []
    path, corpus = data_path(data) if isinstance(data, str | os.PathLike) else None, None
    # abspath names "." and "..", and keeps a link's own name.
    origin = "given in Python" if path is None else Path(os.path.abspath(path)).name  # noqa: PTH100
    with explaining_disk_errors(path or Path()):
        if wanted.kind is Kind.FEED:
            samples, available = _feeds(data, path, limit)
        elif path is not None and wanted.searches and is_beir(path):
            corpus = read_beir(path, limit, notes)
        else:
            reader, rows = open_rows(data, wanted, given, notes)
            if reader.wanted is wanted:
                samples, available = reader.read(rows, limit)
            else:
                corpus = corpus_of_pairs(reader, rows, limit)
    if corpus is not None:
        samples, available = choose(map(document_sample, corpus.documents, corpus.rows), limit)
    # A user's file with a name such as "built-in" must not be mistaken for our own samples.
    origin = f"./{origin}" if origin in OUR_ORIGINS else origin
    found = SampleSet.numbered(samples, origin, available, tuple(dict.fromkeys(notes)))
    return dataclasses.replace(found, corpus=corpus)


@contextlib.contextmanager
def explaining_disk_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = error.strerror or first_line(error)
        raise OnnxpressError(f"Cannot read {error.filename or path}: {cause}. Check the path.") from None


def refuse_non_iterable(data: object) -> None:
    iterable = isinstance(data, Iterable) or hasattr(data, "__getitem__")  # PyTorch data sets have only the latter
    if not iterable or isinstance(data, bytes | bytearray) or getattr(data, "ndim", 1) == 0:
        raise OnnxpressError(f"The data must be a path or a list of samples, not {type(data).__name__}.")


def data_path(data: str | os.PathLike[str]) -> Path:
    spelled = os.fsdecode(data)
    if not spelled.strip() or "\0" in spelled:
        raise OnnxpressError(f"{shown(spelled)} is not a path. Give the path of a data file or a folder.")
    return Path(os.path.expanduser(spelled))  # noqa: PTH111 (Path.expanduser raises for a name like "~$draft.csv")


def _feeds(data: Any, path: Path | None, limit: int) -> tuple[list[Sample], int]:
    if path is None:
        refuse_non_iterable(data)
        return choose_given_feeds(data, limit)
    format_of(path, Kind.FEED)  # it refuses anything but an .npz file
    return choose_npz_feeds(path, limit)


def open_rows(
    data: Data, wanted: Columns, given: Mapping[str, str], notes: list[str]
) -> tuple[RecordReader, Iterator[Row]]:
    """Return the data's rows and a reader for them. An embedder's queries and documents are read as pairs."""
    if isinstance(data, str | os.PathLike):
        found = format_of(path := data_path(data), wanted.kind)
        rows, origin = file_rows(path, found, wanted, given, notes), path.name or str(path)
        media_folder = path if found is Format.FOLDER else path.parent
    else:
        refuse_non_iterable(data)
        rows, origin, media_folder = object_rows(data), "the data", Path()
    first = list(itertools.islice(rows, 1))
    if wanted.searches and first and names_a_search(first[0].names, given):
        wanted, given = PAIRS, with_relevance(first[0].names or (), given)
    return RecordReader(wanted, given, origin, media_folder, notes), itertools.chain(first, rows)


def file_rows(path: Path, found: Format, wanted: Columns, given: Mapping[str, str], notes: list[str]) -> Iterator[Row]:
    known = known_keys(given)
    match found:
        case Format.FOLDER:
            return recording_rows(path, notes) if wanted.kind is Kind.AUDIO else image_rows(path, notes)
        case Format.IMAGE | Format.AUDIO:
            return iter([Row(path.name, None, (Path(path.name),))])
        case Format.JSON:
            return json_rows(path, notes)
        case Format.PARQUET:
            return parquet_rows(path, known)
        case Format.PLAIN if not is_table(path, known):
            return plain_rows(path, notes)
    return table_rows(path, given, notes)
