"""Parquet, a few rows at a time."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

from onnxpress.data.columns import name_key
from onnxpress.data.row import Row
from onnxpress.errors import OnnxpressError, first_line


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
