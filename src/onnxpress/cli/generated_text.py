"""Generated text on standard output, as it comes."""

from __future__ import annotations

import sys
from collections.abc import Sequence

from onnxpress.errors import OnnxpressError
from onnxpress.results import Prediction
from onnxpress.text import printable, printable_lines, shortened


class TextPrinter:
    """Among several inputs, each one's text comes under that input."""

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

    def finish(self, predictions: Sequence[Prediction]) -> None:
        print()
        for given, prediction in zip(self._inputs, predictions, strict=True):
            if prediction.truncated:
                print(f"Too long, so its end was not read: {printable(shortened(given, 60))}", file=sys.stderr)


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
