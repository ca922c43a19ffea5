"""Read arrays that are fed straight to a graph: the rows of an .npz file, or mappings given in Python."""

from __future__ import annotations

import contextlib
import math
import tokenize
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import numpy.typing as npt

from onnxpress.data.formats.recognition import format_of
from onnxpress.data.records import choose
from onnxpress.data.rows import DataSource
from onnxpress.errors import OnnxpressError, first_line
from onnxpress.runtime.sample import Kind, Sample
from onnxpress.runtime.tensors import Tensors

MAX_LOADED_BYTES = 2_000_000_000
MAX_ROWS = 50_000_000
_PLAIN_KINDS = "biufcSU"  # NumPy's codes for booleans, numbers and strings
_DAMAGE = (zipfile.BadZipFile, zlib.error, tokenize.TokenError, EOFError, RuntimeError, SyntaxError, ValueError)


@dataclass(frozen=True)
class _Stored:
    """The header of an array in an .npz file."""

    member: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    by_column: bool  # Fortran order, in which a row is not contiguous
    offset: int

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    def bytes_loaded(self, chosen: int) -> int:
        return self.row_bytes * (self.shape[0] if self.by_column and self.shape else chosen)


def choose_feeds(source: DataSource, limit: int) -> tuple[list[Sample], int]:
    """Return at most `limit` feeds as samples, and how many there are. Only the chosen rows of a file are read."""
    if isinstance(source, Path):
        with _opened(source) as (archive, arrays):
            chosen, available = choose(range(_row_count(arrays, source)), limit)
            _refuse_too_large(arrays, len(chosen), source)
            feeds = zip(chosen, _feeds(archive, arrays, chosen), strict=True)
            return [Sample(feed=feed, row=f"row {index + 1}") for index, feed in feeds], available
    numbered = (Sample(feed=feed, row=f"item {number}") for number, feed in enumerate(every_feed(source), 1))
    samples, available = choose(numbered, limit)
    if not samples:
        raise OnnxpressError("The data is empty. Give at least one mapping of input names to arrays.")
    return samples, available


def every_feed(source: DataSource) -> Iterator[Tensors]:
    """Yield each mapping that was given in Python, or each row of an .npz file as a batch of one."""
    if isinstance(source, Path):
        with _opened(source) as (archive, arrays):
            _refuse_too_large(arrays, 1, source)
            yield from _feeds(archive, arrays, range(_row_count(arrays, source)))
    else:
        for number, item in enumerate([source] if isinstance(source, Mapping) else source, 1):
            yield _given_feed(item, number)


@contextlib.contextmanager
def _opened(path: Path) -> Iterator[tuple[zipfile.ZipFile, dict[str, _Stored]]]:
    format_of(path, Kind.FEED)  # it refuses anything but an .npz file
    try:
        with zipfile.ZipFile(path) as archive:
            members = [member for member in archive.namelist() if member.endswith(".npy")]
            yield archive, {member.removesuffix(".npy"): _header(archive, member, path) for member in members}
    except _DAMAGE as error:
        raise OnnxpressError(
            f"{path.name} cannot be read as an .npz file ({first_line(error)}). Write it again with numpy.savez."
        ) from None


def _refuse_too_large(arrays: Mapping[str, _Stored], rows: int, path: Path) -> None:
    if sum(array.bytes_loaded(rows) for array in arrays.values()) > MAX_LOADED_BYTES:
        raise OnnxpressError(
            f"Reading {rows:,} rows of {path.name} takes over {MAX_LOADED_BYTES // 10**9} GB. "
            "Lower --samples, and save arrays in C order (numpy.ascontiguousarray)."
        )


def _feeds(archive: zipfile.ZipFile, arrays: Mapping[str, _Stored], chosen: Sequence[int]) -> Iterator[Tensors]:
    for values in zip(*(_rows(archive, array, chosen) for array in arrays.values()), strict=True):
        yield dict(zip(arrays, values, strict=True))


def _given_feed(item: object, number: int) -> Tensors:
    where = f"The data, item {number}"
    if not isinstance(item, Mapping) or not item or not all(isinstance(name, str) for name in item):
        raise OnnxpressError(f"{where}: this model takes arrays. Give a mapping of its inputs' names to arrays.")
    return {name: given_array(value, f"{where}: {name!r}") for name, value in item.items()}


def given_array(value: Any, what: str) -> npt.NDArray[Any]:
    try:
        array = np.asarray(_on_the_cpu(value) if hasattr(value, "detach") else value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise OnnxpressError(f"{what} cannot be made an array ({first_line(error)}). Give a NumPy array.") from None
    strings = array.dtype == object and all(isinstance(item, str) for item in array.flat)
    if array.dtype == object and not strings:
        raise OnnxpressError(f"{what} holds neither numbers nor strings. Give a NumPy array of either.")
    return array.copy()  # A generator may fill the same buffer again.


def _on_the_cpu(tensor: Any) -> Any:
    """Move a torch tensor to the CPU and widen half precision, since NumPy has no bfloat16."""
    tensor = tensor.detach().cpu()
    return tensor.float() if tensor.is_floating_point() and tensor.element_size() < 4 else tensor


def _header(archive: zipfile.ZipFile, member: str, path: Path) -> _Stored:
    with archive.open(member) as file:
        first_version = np.lib.format.read_magic(file) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if first_version else np.lib.format.read_array_header_2_0
        shape, by_column, dtype = read_header(file)
        offset = file.tell()
    if dtype.kind not in _PLAIN_KINDS:
        raise OnnxpressError(
            f"{path.name}: {member.removesuffix('.npy')!r} holds Python objects or records, and nothing is unpickled. "
            "Save an array of numbers, with its rows padded to one length."
        )
    if min(shape, default=0) < 0 or offset + math.prod(shape) * dtype.itemsize > archive.getinfo(member).file_size:
        raise ValueError(f"{member} is shorter than its header says")
    return _Stored(member, shape, dtype, by_column, offset)


def _row_count(arrays: Mapping[str, _Stored], path: Path) -> int:
    lengths = {name: array.shape[0] for name, array in arrays.items() if array.shape}
    if len(set(lengths.values())) > 1:
        listed = ", ".join(f"{name} has {length}" for name, length in lengths.items())
        raise OnnxpressError(
            f"The arrays in {path.name} differ in their number of rows: {listed}. Put the batch on the first axis."
        )
    count = max(lengths.values(), default=0)
    if not count:
        raise OnnxpressError(f"There are no rows in {path.name}. Save arrays whose first axis is the batch.")
    if count > MAX_ROWS:
        raise OnnxpressError(f"{path.name} has more than {MAX_ROWS:,} rows. Save a part of them.")
    return count


def _rows(archive: zipfile.ZipFile, array: _Stored, chosen: Sequence[int]) -> Iterator[npt.NDArray[Any]]:
    native = array.dtype.newbyteorder("=")
    with archive.open(array.member) as file:
        if array.by_column or not array.shape:
            whole = np.lib.format.read_array(file, allow_pickle=False)
            # A scalar is a setting that every sample shares.
            yield from ((whole[at : at + 1] if array.shape else whole).astype(native, order="C") for at in chosen)
            return
        for index in chosen:
            file.seek(array.offset + index * array.row_bytes)
            row = np.frombuffer(file.read(array.row_bytes), array.dtype)
            yield row.reshape(1, *array.shape[1:]).astype(native)
