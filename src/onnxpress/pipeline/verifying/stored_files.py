"""Check a bundle on this machine, by its hashes and its stored answers. No PyTorch is needed."""

from __future__ import annotations

import functools

from onnxpress.bundle.reading import Bundle
from onnxpress.measure.isolation import Sandbox
from onnxpress.measure.providers import UnloadableError
from onnxpress.pipeline.verifying.stored_answers import StoredAnswers
from onnxpress.results import Check
from onnxpress.web.folder import PAGE, SCRIPTS


def _may_be_edited(name: str) -> bool:
    """Or removed: the pages, and the demo's scripts."""
    return name in ("README.md", "report.html", PAGE) or name.rpartition("/")[0] == SCRIPTS


def fixed_files(bundle: Bundle) -> list[str]:
    return [name for name in bundle.manifest.hashes if not _may_be_edited(name)]


def check_files(bundle: Bundle) -> list[Check]:
    names = fixed_files(bundle)
    faults = [
        Check(name, False, note=f"it {fault}; copy or build the bundle again")
        for name in names
        if (fault := bundle.fault(name))
    ]
    return faults or [Check(f"hashes of {len(names)} files", True)]


def check_answers(bundle: Bundle, providers: tuple[str, ...], threads: int | None) -> list[Check]:
    stored, checks = StoredAnswers(bundle), []
    for precision, model in bundle.manifest.models.items():
        try:
            with Sandbox() as sandbox:
                run = stored.runner(precision, functools.partial(sandbox.open, providers=providers, threads=threads))
                checks.append(stored.check(precision, run))
        except UnloadableError as error:
            checks.append(Check(stored.name(precision), False, note=str(error)))
            continue
        if model.passed is False:
            checks.append(Check(f"{precision} when built", False, note="it fell short then; report.html says how"))
    return checks
