"""Check a bundle on this machine, by its hashes and its stored answers. No PyTorch is needed."""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable

from onnxpress.results import Check
from onnxpress.runtime.bundle import Bundle
from onnxpress.runtime.manifest import PAGE, SCRIPTS
from onnxpress.runtime.providers import UnloadableError
from onnxpress.runtime.references import read_references
from onnxpress.runtime.sandbox import Sandbox
from onnxpress.runtime.tensors import OpenFile, Runner, sqnr

# Another processor rounds differently, which moves a quantized answer about as far as quantizing did.
_LEEWAY_DB, _ENOUGH_DB = 6.0, 70.0


def _may_be_edited(name: str) -> bool:
    """Whether a user may edit or remove a file: the README, the HTML pages, and the demo's scripts."""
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


class StoredAnswers:
    """Checks a bundle's files, in any engine, against the original model's answers that the bundle stores."""

    def __init__(self, bundle: Bundle) -> None:
        self._bundle, self.processor = bundle, bundle.processor()
        references = read_references(bundle.folder)
        self.samples, self._expected = [sample for sample, _ in references], [values for _, values in references]

    def name(self, precision: str, is_fused: bool = False) -> str:
        return f"{precision}{' (fused)' if is_fused else ''} on {len(self.samples)} stored answers"

    def runner(self, precision: str, open_file: OpenFile) -> Runner:
        """Open the model in one precision. `open_file` opens an ONNX file in the engine that is to be checked."""
        return self.processor.open(self._bundle.model_path(precision), open_file)

    def check(self, precision: str, run: Runner, is_fused: bool = False) -> Check:
        name, entry = self.name(precision, is_fused), self._bundle.manifest.models[precision]
        if not self.samples:
            return Check(name, None, note="it loads, but the bundle was built without running it")
        built = entry.fused_reference_db if is_fused else entry.reference_db
        db = sqnr(self._expected, (answer.values for answer in self.processor.answers(run, self.samples)))
        if built is None:
            return Check(name, None, db, "it was not run when built, so there is no figure to hold it to")
        passed = db >= least_db(built)
        return Check(name, passed, db, "" if passed else f"it reached {built:.1f} dB when built")


def least_db(built: float) -> float:
    """Return the SQNR that a file must reach on another machine, given the one that it reached when it was built."""
    return min(built - _LEEWAY_DB, _ENOUGH_DB)


def check_answers(
    bundle: Bundle, providers: tuple[str, ...], threads: int | None, fused: Collection[str]
) -> list[Check]:
    """Check each precision against the stored answers in ONNX Runtime, and those in `fused` in the fused engine too."""
    stored, checks = StoredAnswers(bundle), []
    for precision, model in bundle.manifest.models.items():
        for is_fused in (False, True) if precision in fused else (False,):
            try:
                with Sandbox() as sandbox:
                    open_file = functools.partial(sandbox.open, providers=providers, threads=threads, is_fused=is_fused)
                    checks.append(stored.check(precision, stored.runner(precision, open_file), is_fused))
            except UnloadableError as error:
                checks.append(Check(stored.name(precision, is_fused), False, note=str(error)))
        if model.passed is False:
            checks.append(Check(f"{precision} when built", False, note="it fell short then; report.html says how"))
    return checks


def first_failed(checks: Iterable[Check]) -> Check | None:
    return next((check for check in checks if check.passed is False), None)


def none_failed(checks: Iterable[Check]) -> bool:
    return first_failed(checks) is None


def overall(verdicts: Collection[bool | None]) -> bool | None:
    """Combine verdicts: False if any failed, else None if any was not checked, else True."""
    return False if False in verdicts else None if None in verdicts else True
