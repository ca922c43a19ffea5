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
        yield from [f"  {prediction.text}"] if prediction.text else []
        yield from ["  nothing found"] if prediction.spans == () or prediction.text == "" else []
        if prediction.vector is not None:
            numbers = ", ".join(f"{number:.4f}" for number in prediction.vector[:_NUMBERS_SHOWN])
            yield f"  [{numbers}, ...] {len(prediction.vector)} numbers; --json prints them all"
        for name, values in (prediction.outputs or {}).items():
            yield f"  {name}: {shortened(str(values), 100)}"
