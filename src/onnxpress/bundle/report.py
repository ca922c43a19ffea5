"""Write report.html, a self-contained page on a build. It quotes built-in samples, but never the user's."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from markupsafe import Markup

from onnxpress.answer_kinds import lines_of
from onnxpress.bundle.layer_chart import layer_bars
from onnxpress.bundle.templating import fill
from onnxpress.bundle.thumbnails import thumbnail
from onnxpress.bundle.trade_chart import trade_chart
from onnxpress.bundle.verdict import next_command, remarks, summary, way_out
from onnxpress.evaluation.evaluator import MovedSample
from onnxpress.figures import left_alone
from onnxpress.results import BuildResult
from onnxpress.runtime.sample import OUR_ORIGINS

REPORT = "report.html"
# `push` uploads a report by default only if it has this mark, since one without it may quote samples and paths.
PUBLIC_MARK = '<meta name="onnxpress-report" content="public">'


@dataclass(frozen=True)
class _MovedRow:
    """What the report shows of a user's sample. It omits the prediction, whose spans or words would quote it."""

    row: str
    db: float
    changed: bool
    before: float | None
    after: float | None


def write_report(folder: Path, result: BuildResult, command: str, moved: Mapping[str, Sequence[MovedSample]]) -> None:
    """Write report.html. `moved` holds, for each precision, the samples whose answers changed most."""
    style, is_ours = fill("report.css"), result.samples.origin in OUR_ORIGINS
    page = fill(
        "report.html",
        result=result,
        command=command,
        is_ours=is_ours,
        moved=moved if is_ours else {name: [_as_row(item) for item in items] for name, items in moved.items()},
        public_mark=Markup(PUBLIC_MARK),
        style=Markup(style),
        # The page's Content Security Policy allows only this style sheet and embedded images.
        style_hash=Markup(base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()),
        summaries={file.precision: summary(result, file) for file in result.files},
        remarks=list(remarks(result)),
        next_command=None if result.passed is False else next_command(result, "."),
        way_out=way_out(result),
        layer_bars=layer_bars,
        trade_chart=trade_chart,
        left_alone=left_alone,
        thumbnail=thumbnail,
        lines_of=lines_of,
    )
    (folder / REPORT).write_bytes(page.encode())


def _as_row(item: MovedSample) -> _MovedRow:
    scores = (lines_of(prediction)[0].score for prediction in (item.before, item.after))
    return _MovedRow(item.sample.row or "a sample", item.db, item.changed, *scores)
