"""Read the user's data, in any supported form, as a set of samples."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterable, Iterator, Mapping
from numbers import Integral
from pathlib import Path

from onnxpress.data.columns import given_columns, known_keys
from onnxpress.data.formats.feeds import choose_given_feeds, choose_npz_feeds
from onnxpress.data.formats.folders import image_rows, recording_rows
from onnxpress.data.formats.json_files import json_rows
from onnxpress.data.formats.lines import plain_rows
from onnxpress.data.formats.recognition import Format, format_of
from onnxpress.data.formats.tables import is_table, parquet_rows, table_rows
from onnxpress.data.records import RecordReader
from onnxpress.data.rows import Row, object_rows, shown
from onnxpress.errors import OnnxpressError, first_line
from onnxpress.runtime.sample import OUR_ORIGINS, Columns, Kind, Sample, SampleSet

Data = str | os.PathLike[str] | Iterable[object]


def read_samples(data: Data, wanted: Columns, columns: Mapping[str, str], limit: int) -> SampleSet:
    """At most `limit` samples from a file, a folder or an iterable: the same ones each time, in the data's order."""
    if isinstance(limit, bool) or not isinstance(limit, Integral) or limit < 1:
        raise OnnxpressError(f"The number of samples (--samples) must be a whole number from 1 up, not {limit!r}.")
    given = given_columns(columns, wanted)
    if wanted.kind is Kind.FEED and given:
        raise OnnxpressError("Arrays are matched to the graph's inputs by their names. Leave out --column.")
    notes: list[str] = []
    if isinstance(data, str | os.PathLike):
        path = data_path(data)
        origin = Path(os.path.abspath(path)).name  # noqa: PTH100 (names "." and "..", and keeps a link's own name)
        with explaining_disk_errors(path):
            samples, available = _from_path(path, wanted, given, limit, notes)
    else:
        origin = "given in Python"
        samples, available = _from_objects(data, wanted, given, limit, notes)
    # A user's file with a name such as "built-in" must not be mistaken for our own samples.
    origin = f"./{origin}" if origin in OUR_ORIGINS else origin
    return SampleSet.numbered(samples, origin, available, tuple(dict.fromkeys(notes)))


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


def _from_objects(
    data: Iterable[object], wanted: Columns, given: Mapping[str, str], limit: int, notes: list[str]
) -> tuple[list[Sample], int]:
    refuse_non_iterable(data)
    if wanted.kind is Kind.FEED:
        return choose_given_feeds(data, limit)
    return RecordReader(wanted, given, "the data", Path(), notes).read(object_rows(data), limit)


def _from_path(
    path: Path, wanted: Columns, given: Mapping[str, str], limit: int, notes: list[str]
) -> tuple[list[Sample], int]:
    found = format_of(path, wanted.kind)
    if found is Format.NPZ:
        return choose_npz_feeds(path, limit)
    rows = file_rows(path, found, wanted, given, notes)
    media_folder = path if found is Format.FOLDER else path.parent
    return RecordReader(wanted, given, path.name or str(path), media_folder, notes).read(rows, limit)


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
