"""report.html: one self-contained page on how a build went. It may quote the user's samples."""

from __future__ import annotations

import base64
import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from markupsafe import Markup

from onnxpress.bundle.layer_chart import layer_bars
from onnxpress.bundle.previews import first_numbers, thumbnail
from onnxpress.bundle.templating import fill
from onnxpress.figures import left_alone
from onnxpress.results import BuildResult, Prediction
from onnxpress.samples.sample import Sample


@dataclass(frozen=True)
class MovedSample:
    sample: Sample
    db: float
    before: Prediction
    after: Prediction


def write_report(folder: Path, result: BuildResult, command: str, moved: Mapping[str, Sequence[MovedSample]]) -> None:
    """`moved` holds, for each precision, the samples whose answers changed most."""
    style = fill("report.css")
    page = fill(
        "report.html",
        result=result,
        command=command,
        moved=moved,
        style=Markup(style),
        # The page's policy allows this one style sheet and embedded images, and nothing else.
        style_hash=Markup(base64.b64encode(hashlib.sha256(style.encode()).digest()).decode()),
        layer_bars=layer_bars,
        left_alone=left_alone,
        thumbnail=thumbnail,
        first_numbers=first_numbers,
    )
    (folder / "report.html").write_bytes(page.encode())
