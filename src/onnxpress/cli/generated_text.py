"""Print generated text and transcripts on standard output."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from onnxpress.errors import OnnxpressError
from onnxpress.results import Prediction
from onnxpress.text import printable, printable_lines, shortened


class TextPrinter:
    """Prints text as it is generated. With several inputs, each text is headed by its input."""

    def __init__(self, inputs: Sequence[str]) -> None:
        self._inputs, self._current = inputs, -1

    @property
    def has_printed(self) -> bool:
        return self._current >= 0

    def __call__(self, number: int, piece: str) -> None:
        if number != self._current and len(self._inputs) > 1:
            print("\n\n" * self.has_printed + f"> {printable(shortened(self._inputs[number], 100))}")
        self._current = number
        print(printable_lines(piece), end="", flush=True)


def print_cuts(predictions: Sequence[Prediction], inputs: Sequence[str]) -> None:
    """Say on standard error which inputs were truncated, and which generated texts stopped at a length limit."""
    for given, prediction in zip(inputs, predictions, strict=True):
        name = printable(shortened(given, 60))
        if prediction.truncated and prediction.segments is None:
            print(f"Too long, so a part was not read: {name}", file=sys.stderr)
        if prediction.finish_reason == "length":
            print(f"Cut at the length limit (see --max-new-tokens): {name}", file=sys.stderr)


def print_segments(predictions: Sequence[Prediction], inputs: Sequence[str]) -> None:
    for given, prediction in zip(inputs, predictions, strict=True):
        if prediction.segments is None:
            raise OnnxpressError("This bundle gives no timestamps. Leave out --timestamps, or build a speech model.")
        if len(inputs) > 1:
            print(f"> {printable(shortened(given, 100))}")
        for segment in prediction.segments:
            print(f"[{_clock(segment.start)} - {_clock(segment.end)}] {printable(segment.text.strip())}")


def _clock(seconds: float) -> str:
    minutes, tenths = divmod(round(seconds * 10), 600)
    return f"{minutes}:{tenths / 10:04.1f}"
