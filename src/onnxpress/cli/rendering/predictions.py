"""Render the results of `run`."""

from __future__ import annotations

from collections.abc import Sequence

from onnxpress import results
from onnxpress.answer_kinds import lines_of
from onnxpress.cli.rendering.lines import Lines
from onnxpress.text import shortened

_OTHER_ALPHABET = "letters outside the trimmed vocabulary, so the answer may differ from the original's"


def prediction_lines(predictions: Sequence[results.Prediction], inputs: Sequence[str]) -> Lines:
    # Predictions with a score come best first. The sort is stable, so the others keep their order.
    for text, prediction in sorted(
        zip(inputs, predictions, strict=True), key=lambda pair: 0 if pair[1].labels else -(pair[1].score or 0)
    ):
        title = shortened(text, 100) + (
            " (truncated: too long for the model, so a part was not read)" if prediction.truncated else ""
        )
        title += f" ({_OTHER_ALPHABET})" if prediction.other_alphabet else ""
        yield title if prediction.score is None else f"{prediction.score:8.3f}  {title}"
        for line in lines_of(prediction):
            if line.text:  # a bare score is in the title
                parts = ("" if line.score is None else f"{line.score:.4f}", line.text, line.detail)
                yield f"  {'  '.join(filter(None, parts))}{'; --json prints them all' if line.is_excerpt else ''}"


def run_lines(result: results.RunResult) -> Lines:
    yield from result.notes
    yield from result.failures
    if result.failed > len(result.failures):
        yield f"...and {result.failed - len(result.failures):,} more."
    marked = "are NaN" if result.output.suffix.lower() == ".npy" else "have only an error"
    cut = f" {result.truncated:,} were too long, and were read in part." * bool(result.truncated)
    if result.unfinished:
        cut += f" {result.unfinished:,} texts were cut at the length limit; see --max-new-tokens."
    if result.other_alphabet:
        cut += f" {result.other_alphabet:,} have {_OTHER_ALPHABET}."
    failed = f" {result.failed:,} FAILED, and {marked}." * bool(result.failed)
    yield f"Wrote {result.rows:,} rows to {result.output}.{cut}{failed}"
