"""The last step of a build: open the bundle as a user would, and compare it with the model's own library."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

from onnxpress.errors import first_line, quiet
from onnxpress.evaluation.library import Ask, check_against
from onnxpress.evaluation.trials import Original
from onnxpress.results import BuildResult, Prediction
from onnxpress.runtime.bundle import open_processor
from onnxpress.runtime.model import load
from onnxpress.runtime.processors.processor import Call
from onnxpress.runtime.sandbox import Sandbox
from onnxpress.runtime.verification import none_failed

_LONGEST, _LONGEST_STREAMED = 2048, 256  # tokens


def checked_against_library(result: BuildResult, original: Original, bundle: Path) -> BuildResult:
    """`result` with the checks, or with the reason why there are none. `bundle` has its manifest and its files."""
    source, ran = original.source, [file.precision for file in result.files if file.fidelity is not None]
    if not ran:
        return result
    with quiet(), Sandbox() as sandbox:
        try:
            library = source.library()
        except Exception as error:  # another library may raise anything
            library = f"its library cannot load it ({first_line(error)})"
        if isinstance(library, str):
            return dataclasses.replace(result, library=library)
        files = {precision: functools.partial(_loaded, bundle, precision) for precision in ran}
        longest = _LONGEST_STREAMED if source.streamed else _LONGEST
        checks = tuple(check_against(library, open_processor(bundle), original.open(sandbox.open), files, longest))
    passed = result.passed if none_failed(checks) else False
    return dataclasses.replace(result, passed=passed, library=library.name, library_checks=checks)


def _loaded(bundle: Path, precision: str) -> Ask:
    model = load(bundle, precision=precision)

    def ask(inputs: Sequence[object], call: Call) -> list[Prediction]:
        keywords = {name: value for name, value in vars(call).items() if value is not None}
        return model(inputs, **keywords)  # type: ignore[arg-type]

    return ask
