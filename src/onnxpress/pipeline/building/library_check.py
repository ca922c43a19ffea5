"""The last step of a build: open the bundle as a user would, and compare it with the model's own library."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from onnxpress.call import Call
from onnxpress.errors import first_line, quiet
from onnxpress.evaluation.library import Ask, check_against
from onnxpress.evaluation.trials import LONGEST_STREAMED, Original, longest_tried
from onnxpress.export.source import Source
from onnxpress.results import BuildResult, Check, Prediction
from onnxpress.runtime.bundle import open_processor
from onnxpress.runtime.model import load
from onnxpress.runtime.sandbox import Sandbox
from onnxpress.runtime.verification import none_failed


def checked_against_library(result: BuildResult, original: Original, bundle: Path, threads: int | None) -> BuildResult:
    """Add the library checks to `result`, or the reason for none. `bundle` must hold its manifest and its files."""
    source, ran = original.source, [file.precision for file in result.files if file.fidelity is not None]
    if not ran:
        return result
    with quiet(), Sandbox(threads) as sandbox:
        try:
            library = source.library()
        except Exception as error:  # another library may raise anything
            library = f"its library cannot load it ({first_line(error)})"
        if isinstance(library, str):
            return _with_checks(result, source, library, ())
        files = {precision: functools.partial(_loaded, bundle, precision, threads) for precision in ran}
        longest = LONGEST_STREAMED if source.streamed else longest_tried(source)
        checks = tuple(check_against(library, open_processor(bundle), original.open(sandbox.open), files, longest))
    return _with_checks(result, source, library.name, checks)


def _with_checks(result: BuildResult, source: Source, library: str, checks: tuple[Check, ...]) -> BuildResult:
    if source.is_merged and not any(check.db is not None for check in checks):
        way_out = "merge it with PEFT's merge_and_unload, and build from that"
        checks += (Check("the adapter's merge", False, note=f"no library gave an answer to check it by; {way_out}"),)
    passed = result.passed if none_failed(checks) else False
    return dataclasses.replace(result, passed=passed, library=library, library_checks=checks)


def _loaded(bundle: Path, precision: str, threads: int | None) -> Ask:
    model = load(bundle, precision=precision, threads=threads)

    def ask(inputs: Sequence[Any], call: Call) -> list[Prediction]:
        return model(inputs, **call.given())

    return ask
