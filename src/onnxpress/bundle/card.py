"""The bundle's model card. It is made to be published, so it never quotes the user's samples, notes or paths."""

from __future__ import annotations

from pathlib import Path

from onnxpress.results import BuildResult


def write_card(folder: Path, result: BuildResult, revision: str | None) -> None:
    """`revision` is the source's commit on the Hub, or None if it came from a local file or folder."""
