"""What `run` makes of each input."""

from __future__ import annotations

from collections.abc import Sequence

from onnxpress import results
from onnxpress.cli.rendering.pieces import Lines
from onnxpress.text import shortened

_LABELS_SHOWN, _NUMBERS_SHOWN = 5, 6


def prediction_lines(predictions: Sequence[results.Prediction], inputs: Sequence[str]) -> Lines:
    # This ranks documents, and moves nothing else.
    for text, prediction in sorted(zip(inputs, predictions, strict=True), key=lambda pair: -(pair[1].score or 0)):
        title = shortened(text, 100) + (
            " (truncated: too long for the model, so a part was not read)" if prediction.truncated else ""
        )
        yield title if prediction.score is None else f"{prediction.score:8.3f}  {title}"
        for label in (prediction.labels or ())[:_LABELS_SHOWN]:
            yield f"  {label.score:.4f}  {label.label}"
        for span in prediction.spans or ():
            yield f"  {span.score:.4f}  {f'{span.label}  ' if span.label else ''}{span.text}  [{span.start}:{span.end}]"
        for box in prediction.boxes or ():
            yield f"  {box.score:.4f}  {box.label}  [{box.xmin:.0f}, {box.ymin:.0f}, {box.xmax:.0f}, {box.ymax:.0f}]"
        if prediction.sparse is not None:
            largest = sorted(prediction.sparse.items(), key=lambda item: -item[1])[:_NUMBERS_SHOWN]
            weights = "".join(f"{token}: {weight:.4f}, " for token, weight in largest)
            yield f"  {{{weights}...}} {len(prediction.sparse)} weights by token id; --json prints them all"
        if prediction.vectors:
            yield f"  {len(prediction.vectors)} vectors of {len(prediction.vectors[0])} numbers; --json prints them"
        yield from [f"  {prediction.text}"] if prediction.text else []
        yield from ["  nothing found"] if () in (prediction.spans, prediction.boxes) or prediction.text == "" else []
        if prediction.vector is not None:
            numbers = ", ".join(f"{number:.4f}" for number in prediction.vector[:_NUMBERS_SHOWN])
            yield f"  [{numbers}, ...] {len(prediction.vector)} numbers; --json prints them all"
        for name, values in (prediction.outputs or {}).items():
            yield f"  {name}: {shortened(str(values), 100)}"


def run_lines(result: results.RunResult) -> Lines:
    yield from result.notes
    yield from result.failures
    if result.failed > len(result.failures):
        yield f"...and {result.failed - len(result.failures):,} more."
    marked = "are NaN" if result.output.suffix.lower() == ".npy" else "have only an error"
    cut = f" {result.truncated:,} were too long, and were read in part." * bool(result.truncated)
    if result.unfinished:
        cut += f" {result.unfinished:,} texts were cut at the length limit; see --max-new-tokens."
    failed = f" {result.failed:,} FAILED, and {marked}." * bool(result.failed)
    yield f"Wrote {result.rows:,} rows to {result.output}.{cut}{failed}"
