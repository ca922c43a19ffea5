"""report.html: one self-contained page on how a build went. It may quote the user's samples."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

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
