"""Read every text in the user's data, without sampling."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from onnxpress.data.beir import beir_texts, is_beir
from onnxpress.data.columns import given_columns
from onnxpress.data.reading import Data, data_path, explaining_disk_errors, open_rows
from onnxpress.runtime.processors.processor import Processor


def every_text(data: Data, columns: Mapping[str, str], processor: Processor) -> Iterator[str]:
    wanted = processor.task.columns
    path = data_path(data) if isinstance(data, str | os.PathLike) else None
    with explaining_disk_errors(path or Path()):
        if path is not None and wanted.searches and is_beir(path):
            yield from beir_texts(path)
            return
        reader, rows = open_rows(data, wanted, given_columns(columns, wanted), [])
        for usable in reader.usable(rows):
            yield from filter(None, map(usable.fields.get, ("text", "text_pair")))
