"""Tables and phrases that the renderers of several results share."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from onnxpress import results
from onnxpress.figures import agreement, interval, retrieval_rows, retrieval_sentences

Lines = Iterator[str]
VERDICTS = {True: "Passed.", False: "FELL SHORT: see above.", None: "NOT CHECKED: see above."}


def table(rows: Sequence[Sequence[str]], numbers_from: int = 1) -> Lines:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (
            cell.rjust(width) if index >= numbers_from else cell.ljust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        yield "  ".join(cells).rstrip()


def shape_text(shape: Sequence[int | str] | None) -> str:
    return "any shape" if shape is None else f"[{', '.join(map(str, shape))}]"


def score_lines(fidelity: results.Fidelity | None) -> Lines:
    if fidelity and (score := fidelity.score):
        yield f"{score.measure} against your labels, with 95% intervals:"
        yield f"  before {score.before:.3f} ({interval(score.before_interval)})"
        yield f"  after  {score.after:.3f} ({interval(score.after_interval)})"
        yield f"  change {score.after - score.before:+.3f} ({interval(score.change_interval)})"
    if fidelity and fidelity.retrieval:
        yield from retrieval_sentences(fidelity.retrieval)
        yield from table(retrieval_rows(fidelity.retrieval))


def against_budget(fidelity: results.Fidelity) -> str:
    return f"{agreement(fidelity)} (needs {fidelity.budget:g})"
