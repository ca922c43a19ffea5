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
from onnxpress.results import BuildResult, Prediction, WeightReport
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
        left_alone=_left_alone,
        thumbnail=thumbnail,
        first_numbers=first_numbers,
    )
    (folder / "report.html").write_bytes(page.encode())


def _left_alone(weights: Sequence[WeightReport]) -> dict[tuple[str, str], list[str]]:
    """The names of the weights that are not in the precision asked for, by how they are stored and why."""
    groups: dict[tuple[str, str], list[str]] = {}
    for weight in weights:
        if weight.reason:
            groups.setdefault((weight.stored_as, weight.reason), []).append(weight.name)
    return groups
