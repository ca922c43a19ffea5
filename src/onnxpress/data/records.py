"""Turn rows into samples: give the columns their roles, skip empty rows, and draw a repeatable random sample."""

from __future__ import annotations

import dataclasses
import functools
import heapq
import itertools
import os
import random
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from onnxpress.data import values
from onnxpress.data.columns import REQUIRED_ROLES, find_columns, name_key, position_of
from onnxpress.data.rows import Row, shown
from onnxpress.errors import OnnxpressError
from onnxpress.runtime.media.audio import open_audio
from onnxpress.runtime.media.images import needs_converting, open_image
from onnxpress.runtime.media.values import as_audio, as_image
from onnxpress.runtime.sample import Columns, Kind, Sample

ROWS_THAT_NAME_COLUMNS = 200  # JSON records may leave out their empty fields, so the first is not enough

Item = TypeVar("Item")

_LONGEST_RUN = 32


class Usable(NamedTuple):
    source: Row
    number: int
    fields: dict[str, Any]  # by role


@dataclasses.dataclass
class RecordReader:
    """Reads `rows` once, and converts each row's values by the roles of their columns."""

    rows: Iterator[Row]
    wanted: Columns
    given: Mapping[str, str]
    origin: str  # for messages
    media_folder: Path  # where relative paths start
    notes: list[str]
    row_count: int = 0  # with the skipped rows; it is known once `usable` has ended

    def read(self, limit: int) -> tuple[list[Sample], int]:
        """Return at most `limit` samples, chosen repeatably at random, and the number of usable rows."""
        if self.wanted.kind is Kind.PAIR:  # a ranking means little without the query's other documents
            chosen, available = choose_runs(self.usable(), limit, key=lambda usable: usable.fields["text"])
        else:
            chosen, available = choose(self.usable(), limit)
        return [_sample(usable) for usable in chosen], available

    def with_roles(self) -> Iterator[tuple[Row, Mapping[str, int], bool]]:
        """Yield each row, the index of each role's value in the row, and whether the data has an id column."""
        first_rows = list(itertools.islice(self.rows, ROWS_THAT_NAME_COLUMNS))
        if not first_rows:
            raise OnnxpressError(f"There are no rows in {self.origin}. Give data with at least one sample.")
        try:
            columns = self._columns(first_rows)
        except OnnxpressError as error:  # a row that cannot be read is the likelier cause
            raise OnnxpressError(next((row.fault for row in first_rows if row.fault), str(error))) from None
        required = REQUIRED_ROLES[self.wanted.kind]

        # The roles of the values in a row that has no column names.
        known = [role for role in self.wanted.roles if role != "id"]
        unnamed = ("text", "text_pair") if "text" in required else known if "audio" in required else required

        @functools.lru_cache(maxsize=64)
        def positions(names: tuple[str, ...] | None) -> dict[str, int]:
            if names is None:
                return {role: place for place, role in enumerate(unnamed)}
            found = columns or find_columns(names, self.wanted, self.given, self.origin, [])
            places = {role: position_of(name, names, self.origin) for role, name in found.items()}
            return {role: place for role, place in places.items() if place is not None}

        return ((row, positions(row.names), "id" in columns) for row in itertools.chain(first_rows, self.rows))

    def missing(self, fields: Mapping[str, Any]) -> list[str]:
        return [role for role in REQUIRED_ROLES[self.wanted.kind] if fields.get(role) is None]

    def usable(self) -> Iterator[Usable]:
        total, skipped, first_skipped, required = 0, 0, "", REQUIRED_ROLES[self.wanted.kind]
        unsupported: list[str] = []
        for row, positions, _ in self.with_roles():
            image = row.values[0] if row.values and positions.get("image") == 0 else None  # as in a folder's rows
            if isinstance(image, Path) and needs_converting(image):
                unsupported.append(image.as_posix())
                continue
            total += 1
            if not self.missing(fields := self.fields(row, positions)):
                yield Usable(row, total, fields)
            else:
                skipped, first_skipped = skipped + 1, first_skipped or row.where
        self.row_count = total + len(unsupported)
        if unsupported:
            way_out = f"{len(unsupported):,} (first: {unsupported[0]}). Save them as JPEG or PNG."
            if not total:
                raise OnnxpressError(f"All images of {self.origin} are in formats that cannot be read: {way_out}")
            self.notes.append(f"Skipped images in formats that cannot be read: {way_out}")
        needed = " or ".join(required)
        if skipped == total:
            example = ", ".join(f'"{role}": "..."' for role in required)
            raise OnnxpressError(
                f"Every row of {self.origin} has an empty {needed}. "
                f"Give records such as {{{example}}}, or choose other columns with --column ROLE=NAME."
            )
        if skipped:
            self.notes.append(f"Skipped {skipped:,} of {total:,} rows with an empty {needed} (first: {first_skipped}).")

    def _columns(self, rows: Sequence[Row]) -> dict[str, str]:
        headers = dict.fromkeys(row.names for row in rows if row.names is not None)
        if not headers:
            if any(self.given.values()):
                raise OnnxpressError(f"There are no named columns in {self.origin}. Leave out --column.")
            return {}
        names: list[str] = []
        seen: set[str] = set()
        for header in headers:  # A name that a later row spells another way is the same column.
            names += [name for name in header if name_key(name) not in seen]
            seen.update(map(name_key, header))
        return find_columns(names, self.wanted, self.given, self.origin, self.notes)

    def fields(self, row: Row, positions: Mapping[str, int]) -> dict[str, Any]:
        if row.fault:
            raise OnnxpressError(row.fault)
        fields = {role: self._value(row, role, place) for role, place in positions.items() if place < len(row.values)}
        tokens, tags = fields.get("tokens"), fields.get("tags")
        if tokens and tags and len(tokens) != len(tags):
            raise OnnxpressError(
                f"{row.where}: there are {len(tokens)} tokens but {len(tags)} tags. Give one tag for each token."
            )
        if not tokens:
            fields.pop("tags", None)
        elif not fields.get("text"):
            fields["text"] = " ".join(tokens) if any(map(str.strip, tokens)) else None
        return fields

    def _value(self, row: Row, role: str, place: int) -> Any:
        value = row.values[place]
        try:
            return self._converted(value, role, row.separator)
        except ValueError as error:
            way_out = "Correct it"
            if row.names is not None:
                way_out += f", or choose another column than {row.names[place]!r} with --column {role}=NAME"
                way_out += "" if role in REQUIRED_ROLES[self.wanted.kind] else f" (--column {role}= for none)"
            raise OnnxpressError(f"{row.where}: the {role} value {shown(value)} {error}. {way_out}.") from None

    def _converted(self, value: object, role: str, separator: str) -> object:
        match role:
            case "label":
                return values.as_label(value, separator)
            case "score":
                return values.as_score(value, separator)
            case "image":
                return as_image(value, self.media_folder)
            case "audio":
                return as_audio(value, self.media_folder)
            case "tokens" | "tags":
                return values.as_words(value)
        return values.as_text(value)


def _sample(usable: Usable) -> Sample:
    """Make a sample of a row. A media file is opened once to fail early, but is kept as a path to save memory."""
    fields, row = usable.fields, usable.source.place(usable.number)
    try:
        if "image" in fields:
            return Sample(image=_checked(fields["image"], open_image), label=fields.get("label"), row=row)
        if "audio" in fields:
            label = fields.get("transcript", fields.get("label"))
            return Sample(audio=_checked(fields["audio"], open_audio), label=label, row=row)
    except OnnxpressError as error:
        raise OnnxpressError(f"{usable.source.where}: {error}") from None
    return Sample(**fields, row=row)


def _checked(media: object, open_media: Callable[[Any], Item]) -> Path | Item:
    if not isinstance(media, Path):
        return open_media(media)
    open_media(path := located(media))
    return path.absolute()


def located(path: Path) -> Path:
    if os.path.exists(path):  # noqa: PTH110 (Path.exists raises for a name that is too long)
        return path
    return Path(str(path).replace("\\", "/"))  # The list may have been made on Windows.


def choose(items: Iterable[Item], limit: int) -> tuple[list[Item], int]:
    """Reservoir-sample at most `limit` items with a fixed seed. Return them in order, and the total count."""
    draw = random.Random(0).random  # the one method whose sequence Python keeps the same across versions
    kept: list[tuple[int, Item]] = []
    count = 0
    for count, item in enumerate(items, 1):
        if count <= limit:
            kept.append((count, item))
        elif (slot := int(draw() * count)) < limit:
            kept[slot] = (count, item)
    return [item for _, item in sorted(kept, key=lambda entry: entry[0])], count


def choose_runs(items: Iterable[Item], limit: int, key: Callable[[Item], object]) -> tuple[list[Item], int]:
    """Sample like `choose`, but keep consecutive items with one key together, in runs of up to `_LONGEST_RUN`."""
    draw = random.Random(0).random
    kept: list[tuple[float, int, Item]] = []  # a heap, whose top is the next item to be evicted
    count, luck = 0, 0.0
    for _, run in itertools.groupby(items, key):
        for place, item in enumerate(run):
            count, luck = count + 1, luck if place % _LONGEST_RUN else draw()
            (heapq.heappush if len(kept) < limit else heapq.heappushpop)(kept, (luck, -count, item))
    return [item for _, _, item in sorted(kept, key=lambda entry: -entry[1])], count
