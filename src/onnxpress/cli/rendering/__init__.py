"""Render results as lines of plain text. No markup is interpreted, so a user's text is printed as it is."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from onnxpress import results
from onnxpress.cli.rendering.changes import build_lines, optimize_lines, quantize_lines
from onnxpress.cli.rendering.files import inspect_lines, push_lines
from onnxpress.cli.rendering.lines import Lines
from onnxpress.cli.rendering.measurements import bench_lines, verify_lines
from onnxpress.cli.rendering.predictions import prediction_lines, run_lines
from onnxpress.text import printable

_LINES: dict[type, Callable[[Any], Lines]] = {
    results.BuildResult: build_lines,
    results.QuantizeResult: quantize_lines,
    results.OptimizeResult: optimize_lines,
    results.VerifyResult: verify_lines,
    results.BenchResult: bench_lines,
    results.InspectResult: inspect_lines,
    results.RunResult: run_lines,
    results.PushResult: push_lines,
}


def render(result: object, inputs: Sequence[str]) -> Lines:
    return map(
        printable, prediction_lines(result, inputs) if isinstance(result, list) else _LINES[type(result)](result)
    )
