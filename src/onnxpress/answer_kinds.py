"""One class for each field of a `Prediction`: how its value is compared, shown, and written to a table."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from onnxpress.json_files import strict_json
from onnxpress.results import Box, Label, Prediction, Segment, Span

_LABELS_SHOWN, _NUMBERS_SHOWN = 5, 6
Numbers = Iterable[tuple[object, float]]


@dataclass(frozen=True)
class Line:
    """One displayed line of a prediction, shared by the terminal, the report and drawings."""

    text: str
    score: float | None = None
    detail: str = ""
    is_excerpt: bool = False  # the answer has more numbers than `text` shows
    region: tuple[float, float, float, float] | None = None  # the corners of its place in the image


@dataclass(frozen=True)
class AnswerKind:
    """Handles one field of a `Prediction`. Metadata fields, such as `truncated`, use this base class directly."""

    field: str
    arrow_name: str = "string"  # the name of the pyarrow function that makes the column's type
    is_array: ClassVar[bool] = False  # every answer has one shape, so that a .npy file can hold them
    is_in_image: ClassVar[bool] = False  # its lines have regions

    def of(self, prediction: Prediction) -> Any:
        return getattr(prediction, self.field)

    @property
    def example(self) -> str:
        """The attribute of a prediction that a model card's example prints."""
        return self.field

    def numbers(self, value: Any) -> Numbers:
        """Return the (key, number) pairs by which two answers are compared. A missing key counts as zero."""
        raise NotImplementedError(f"{self.field} is no task's answer")

    def decision(self, value: Any) -> object:
        """Return the part of an answer that a user acts on, such as the top label without its score."""
        return None

    def lines(self, value: Any) -> Iterable[Line]:
        return ()

    def cells(self, value: Any) -> dict[str, Any]:
        """Return the answer as plain values, keyed by output column."""
        return {self.field: value}

    def arrow_type(self, arrow: Any) -> Any:
        return getattr(arrow, self.arrow_name)()

    def arrow_value(self, cell: Any) -> Any:
        return cell


class _Records(AnswerKind):
    record: ClassVar[Any]

    def cells(self, value: Sequence[object]) -> dict[str, Any]:
        return {self.field: [vars(item) for item in value]}

    def arrow_type(self, arrow: Any) -> Any:
        types = {"float": arrow.float64(), "int": arrow.int64()}
        fields = dataclasses.fields(self.record)
        return arrow.list_(arrow.struct({item.name: types.get(str(item.type), arrow.string()) for item in fields}))


class _Labels(_Records):
    record, example = Label, "labels[0]"

    def numbers(self, value: Sequence[Label]) -> Numbers:
        return ((label.label, label.score) for label in value)

    def decision(self, value: Sequence[Label]) -> object:
        return value[0].label

    def lines(self, value: Sequence[Label]) -> Iterable[Line]:
        return (Line(label.label, label.score) for label in value[:_LABELS_SHOWN])

    def cells(self, value: Sequence[Any]) -> dict[str, Any]:
        """The best label and its score get columns of their own."""
        return {**vars(value[0]), **super().cells(value)}


class _Spans(_Records):
    record = Span

    def numbers(self, value: Sequence[Span]) -> Numbers:
        return (((span.text, span.start, span.end, span.label), span.score) for span in value)

    def decision(self, value: Sequence[Span]) -> object:
        return [(span.start, span.end, span.label) for span in value]

    def lines(self, value: Sequence[Span]) -> Iterable[Line]:
        return (Line(f"{s.label}  {s.text}" if s.label else s.text, s.score, f"[{s.start}:{s.end}]") for s in value)


class _Boxes(_Records):
    record, is_in_image = Box, True

    def numbers(self, value: Sequence[Box]) -> Numbers:
        return (((label, at), x) for label, *xs in map(dataclasses.astuple, value) for at, x in enumerate(xs))

    def decision(self, value: Sequence[Box]) -> object:
        return sorted(box.label for box in value)

    def lines(self, value: Sequence[Box]) -> Iterator[Line]:
        for box in value:
            corners = (box.xmin, box.ymin, box.xmax, box.ymax)
            yield Line(box.label, box.score, "[{:.0f}, {:.0f}, {:.0f}, {:.0f}]".format(*corners), region=corners)


class _Segments(_Records):
    record = Segment


class _Text(AnswerKind):
    def numbers(self, value: str) -> Numbers:
        return [(value, 1.0)]

    def decision(self, value: str) -> object:
        return value

    def lines(self, value: str) -> Iterable[Line]:
        return [Line(value)] if value else []


class _Score(AnswerKind):
    is_array = True

    def numbers(self, value: float) -> Numbers:
        return [(self.field, value)]

    def lines(self, value: float) -> Iterable[Line]:
        return [Line("", value)]


class _Vector(AnswerKind):
    is_array = True

    def numbers(self, value: Sequence[float]) -> Numbers:
        return enumerate(value)

    def lines(self, value: Sequence[float]) -> Iterable[Line]:
        return [Line(_first_numbers(value), detail=f"{len(value)} numbers", is_excerpt=True)]

    def arrow_type(self, arrow: Any) -> Any:
        return arrow.list_(arrow.float32())


class _Vectors(AnswerKind):
    def numbers(self, value: Sequence[Sequence[float]]) -> Numbers:
        return (((row, at), x) for row, vector in enumerate(value) for at, x in enumerate(vector))

    def lines(self, value: Sequence[Sequence[float]]) -> Iterable[Line]:
        detail = f"{len(value)} vectors of {len(value[0])} numbers" if value else ""
        return [Line(_first_numbers(first), detail=detail, is_excerpt=True) for first in value[:1]]

    def arrow_type(self, arrow: Any) -> Any:
        return arrow.list_(arrow.list_(arrow.float32()))


class _Sparse(AnswerKind):
    def numbers(self, value: Mapping[int, float]) -> Numbers:
        return value.items()

    def lines(self, value: Mapping[int, float]) -> Iterable[Line]:
        largest = sorted(value.items(), key=lambda item: -item[1])[:_NUMBERS_SHOWN]
        weights = "".join(f"{token}: {weight:.4f}, " for token, weight in largest)
        return [Line(f"{{{weights}...}}", detail=f"{len(value)} weights by token id", is_excerpt=True)]

    def arrow_type(self, arrow: Any) -> Any:
        return arrow.map_(arrow.int64(), arrow.float32())


class _Outputs(AnswerKind):
    def lines(self, value: Mapping[str, Sequence[object]]) -> Iterable[Line]:
        return (Line(f"{name}: {_first_numbers(values)}") for name, values in value.items())

    def arrow_value(self, cell: Any) -> Any:
        return strict_json(cell)  # no one type fits every model's outputs


LABELS, SPANS, BOXES, TEXT = _Labels("labels"), _Spans("spans"), _Boxes("boxes"), _Text("text")
SCORE, VECTOR, VECTORS = _Score("score", "float64"), _Vector("vector"), _Vectors("vectors")
SPARSE, OUTPUTS = _Sparse("sparse"), _Outputs("outputs")
_MARKS = (AnswerKind("truncated", "bool_"), AnswerKind("other_alphabet", "bool_"))
_REMARKS = (*_MARKS, AnswerKind("finish_reason"), AnswerKind("new_tokens", "int64"))
KINDS = {
    kind.field: kind
    for kind in (LABELS, SPANS, BOXES, TEXT, SCORE, VECTOR, VECTORS, SPARSE, OUTPUTS, _Segments("segments"), *_REMARKS)
}


def filled(prediction: Prediction) -> list[tuple[AnswerKind, Any]]:
    """Return (kind, value) for each field that is set. A field with no kind raises KeyError, so none is skipped."""
    return [(KINDS[name], value) for name, value in vars(prediction).items() if value is not None]


def lines_of(prediction: Prediction) -> list[Line]:
    return [line for kind, value in filled(prediction) for line in kind.lines(value)] or [Line("nothing found")]


def _first_numbers(values: Sequence[object]) -> str:
    first = list(itertools.islice(_flattened(values), _NUMBERS_SHOWN + 1))
    shown = [f"{value:.4g}" if isinstance(value, float) else str(value) for value in first[:_NUMBERS_SHOWN]]
    return f"[{', '.join(shown)}{', ...' if len(first) > _NUMBERS_SHOWN else ''}]"


def _flattened(values: Sequence[object]) -> Iterator[object]:
    for value in values:
        yield from _flattened(value) if isinstance(value, list) else [value]
