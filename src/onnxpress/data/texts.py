"""Read every text in the user's data, without sampling."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from pathlib import Path

from onnxpress.data.beir import beir_texts, is_beir
from onnxpress.data.columns import given_columns
from onnxpress.data.reading import Data, data_source, open_rows
from onnxpress.runtime.processors.processor import Processor


def every_text(data: Data, columns: Mapping[str, str], processor: Processor) -> Iterator[str]:
    wanted = processor.task.columns
    with data_source(data) as source:
        if isinstance(source, Path) and wanted.searches and is_beir(source):
            yield from beir_texts(source)
            return
        for usable in open_rows(source, wanted, given_columns(columns, wanted), []).usable():
            yield from filter(None, map(usable.fields.get, ("text", "text_pair")))
