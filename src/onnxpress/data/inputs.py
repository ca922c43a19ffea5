"""Read every row of the user's data as a model input with its id, for `run --data`. No row is skipped."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path

from onnxpress.data.columns import given_columns
from onnxpress.data.formats.feeds import every_feed
from onnxpress.data.reading import Data, data_source, open_rows
from onnxpress.data.records import RecordReader, located
from onnxpress.errors import OnnxpressError
from onnxpress.runtime.media.audio import Recording
from onnxpress.runtime.sample import Columns, Kind

_ROLES = {Kind.TEXT: ("text", "tokens"), Kind.PAIR: ("text",), Kind.IMAGE: ("image",), Kind.AUDIO: ("audio",)}


@dataclass(frozen=True)
class InputRow:
    id: object  # from the id column; else a file's path inside its folder, or the row's number from 1
    where: str
    item: object  # the input, in the form that a loaded model takes
    fault: str = ""  # why the row cannot be read, if `item` is None


def input_rows(
    data: Data, kind: Kind, takes_pairs: bool, columns: Mapping[str, str], notes: list[str]
) -> Iterator[InputRow]:
    wanted = Columns(kind, ("id", *_ROLES.get(kind, ()), *(["text_pair"] if takes_pairs else [])), takes_pairs)
    given = given_columns(columns, wanted)
    if idle := [role for role, name in given.items() if name and (role not in wanted.roles or kind is Kind.FEED)]:
        raise OnnxpressError(f"This model reads no column as {idle[0]}. Leave out --column {idle[0]}=...")
    with data_source(data) as source:
        if kind is Kind.FEED:
            origin = source.name if isinstance(source, Path) else "The data"
            for number, feed in enumerate(every_feed(source), 1):
                yield InputRow(number, f"{origin}, row {number}", feed)
        else:
            yield from _records(open_rows(source, wanted, given, notes))


def _records(reader: RecordReader) -> Iterator[InputRow]:
    for number, (row, positions, has_ids) in enumerate(reader.with_roles(), 1):
        cells = {role: row.values[place] for role, place in positions.items() if place < len(row.values)}
        name = row.file.as_posix() if row.file else cells.get("id") if has_ids else number
        try:
            fields = reader.fields(row, {role: place for role, place in positions.items() if role != "id"})
            if missing := reader.missing(fields):
                raise OnnxpressError(f"{row.where}: its {missing[0]} is empty.")
        except OnnxpressError as error:
            yield InputRow(name, row.where, None, str(error))
            continue
        # Offsets count from the start of the cell, so a text keeps the spaces around it.
        texts = [
            cells[r] if isinstance(cells.get(r), str) else fields[r] for r in ("text", "text_pair") if fields.get(r)
        ]
        media = fields.get("image") or fields.get("audio")
        if isinstance(media, Recording):
            media = {"array": media.waveform, "sampling_rate": media.rate}
        item = texts[0] if len(texts) == 1 else tuple(texts) or (located(media) if isinstance(media, Path) else media)
        yield InputRow(name, row.where, item)
