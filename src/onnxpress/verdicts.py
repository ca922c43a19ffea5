"""Which of a bundle's files may be taken when nobody names one."""

from __future__ import annotations

from collections.abc import Mapping

from onnxpress.precisions import default_among
from onnxpress.results import BuildResult

Verdicts = Mapping[str, bool | None]  # by precision; None for a file that was not checked


def verdicts_of(result: BuildResult) -> Verdicts:
    """A fault in the graph that all the files are made from fails each of them."""
    is_sound = all(check.passed is not False for check in result.checks)
    return {file.precision: is_sound and file.passed for file in result.files}


def best_judged(verdicts: Verdicts) -> list[str]:
    """Those that passed, or else those that were not checked, or else all."""
    passed = [precision for precision, verdict in verdicts.items() if verdict]
    return passed or [precision for precision, verdict in verdicts.items() if verdict is None] or list(verdicts)


def default_file(verdicts: Verdicts) -> str:
    return default_among(best_judged(verdicts))
