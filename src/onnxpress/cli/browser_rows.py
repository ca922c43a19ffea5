"""The table that `verify --browser` adds."""

from __future__ import annotations

from collections.abc import Sequence

from onnxpress.figures import decibels, milliseconds
from onnxpress.results import BrowserRun

_MARKS = {True: "ok", False: "FAILED", None: "not run"}


def browser_rows(runs: Sequence[BrowserRun]) -> list[list[str]]:
    rows = [["", "precision", "device", "fidelity", "load", "one sample", ""]] if runs else []
    for run in runs:
        times = ("" if time is None else milliseconds(time) for time in (run.load_ms, run.latency_ms))
        rows.append([_MARKS[run.passed], run.precision, run.device, decibels(run.db), *times, run.note])
    return rows
