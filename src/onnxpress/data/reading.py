"""Read the user's data, in any supported form, as a set of samples."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import os
from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral
from pathlib import Path

from onnxpress.data.beir import is_beir, read_beir
from onnxpress.data.columns import given_columns, known_keys, names_a_search, with_relevance
from onnxpress.data.corpus import corpus_of_pairs, document_sample
from onnxpress.data.formats.feeds import choose_feeds
from onnxpress.data.formats.folders import image_rows, recording_rows
from onnxpress.data.formats.json_files import json_rows
from onnxpress.data.formats.lines import plain_rows
from onnxpress.data.formats.recognition import Format, format_of
from onnxpress.data.formats.tables import is_table, parquet_rows, table_rows
from onnxpress.data.records import RecordReader, choose
from onnxpress.data.rows import DataSource, Row, object_rows, shown
from onnxpress.errors import OnnxpressError, first_line
from onnxpress.runtime.sample import OUR_ORIGINS, PAIRS, Columns, Kind, SampleSet

Data = str | os.PathLike[str] | Iterable[object]


def read_samples(data: Data, wanted: Columns, columns: Mapping[str, str], limit: int) -> SampleSet:
    """Draw at most `limit` samples from a file, a folder or an iterable, repeatably and in the data's order."""
    if isinstance(limit, bool) or not isinstance(limit, Integral) or limit < 1:
        raise OnnxpressError(f"The number of samples (--samples) must be a whole number from 1 up, not {limit!r}.")
    given = given_columns(columns, wanted)
    if wanted.kind is Kind.FEED and given:
        raise OnnxpressError("Arrays are matched to the graph's inputs by their names. Leave out --column.")
    notes: list[str] = []
    corpus = None
    with data_source(data) as source:
        if wanted.kind is Kind.FEED:
            samples, available = choose_feeds(source, limit)
        elif isinstance(source, Path) and wanted.searches and is_beir(source):
            corpus = read_beir(source, limit, notes)
        else:
            reader = open_rows(source, wanted, given, notes)
            if reader.wanted is wanted:
                samples, available = reader.read(limit)
            else:  # the rows pair queries with documents
                corpus = corpus_of_pairs(reader, limit)
    if corpus is not None:
        samples, available = choose(map(document_sample, corpus.documents, corpus.rows), limit)
    # abspath names "." and "..", and keeps a link's own name.
    origin = Path(os.path.abspath(source)).name if isinstance(source, Path) else "given in Python"  # noqa: PTH100
    # A user's file with a name such as "built-in" must not be mistaken for our own samples.
    origin = f"./{origin}" if origin in OUR_ORIGINS else origin
    found = SampleSet.numbered(samples, origin, available, tuple(dict.fromkeys(notes)))
    return dataclasses.replace(found, corpus=corpus)


@contextlib.contextmanager
def data_source(data: Data) -> Iterator[DataSource]:
    """Validate `data`, and yield it as a `Path` or an iterable. A disk error in the block gets an explanation."""
    source = _as_path(data) if isinstance(data, str | os.PathLike) else _as_iterable(data)
    try:
        yield source
    except OSError as error:
        path = error.filename or (source if isinstance(source, Path) else Path())
        raise OnnxpressError(f"Cannot read {path}: {error.strerror or first_line(error)}. Check the path.") from None


def _as_iterable(data: Iterable[object]) -> Iterable[object]:
    iterable = isinstance(data, Iterable) or hasattr(data, "__getitem__")  # PyTorch data sets have only the latter
    if not iterable or isinstance(data, bytes | bytearray) or getattr(data, "ndim", 1) == 0:
        raise OnnxpressError(f"The data must be a path or a list of samples, not {type(data).__name__}.")
    return data


def _as_path(data: str | os.PathLike[str]) -> Path:
    spelled = os.fsdecode(data)
    if not spelled.strip() or "\0" in spelled:
        raise OnnxpressError(f"{shown(spelled)} is not a path. Give the path of a data file or a folder.")
    return Path(os.path.expanduser(spelled))  # noqa: PTH111 (Path.expanduser raises for a name like "~$draft.csv")


def open_rows(source: DataSource, wanted: Columns, given: Mapping[str, str], notes: list[str]) -> RecordReader:
    """Return a reader of the data's rows. An embedder's queries and documents are read as pairs."""
    if isinstance(source, Path):
        rows, origin = _file_rows(source, wanted.kind, given, notes), source.name or str(source)
        media_folder = source if source.is_dir() else source.parent
    else:
        rows, origin, media_folder = object_rows(source), "the data", Path()
    first = list(itertools.islice(rows, 1))
    if wanted.searches and first and names_a_search(first[0].names, given):
        wanted, given = PAIRS, with_relevance(first[0].names or (), given)
    return RecordReader(itertools.chain(first, rows), wanted, given, origin, media_folder, notes)


def _file_rows(path: Path, kind: Kind, given: Mapping[str, str], notes: list[str]) -> Iterator[Row]:
    known = known_keys(given)
    match format_of(path, kind):
        case Format.FOLDER:
            return recording_rows(path, notes) if kind is Kind.AUDIO else image_rows(path, notes)
        case Format.IMAGE | Format.AUDIO:
            return iter([Row(path.name, None, (Path(path.name),), file=Path(path.name))])
        case Format.JSON:
            return json_rows(path, notes)
        case Format.PARQUET:
            return parquet_rows(path, known)
        case Format.PLAIN if not is_table(path, known):
            return plain_rows(path, notes)
    return table_rows(path, given, notes)
