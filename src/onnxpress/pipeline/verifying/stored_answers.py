"""Hold a bundle's files to the answers that it stores from the original, whatever engine runs them."""

from __future__ import annotations

from collections.abc import Callable
from pathlib import Path

from onnxpress.bundle.reading import Bundle
from onnxpress.bundle.references import read_references
from onnxpress.measure.checks import decibels
from onnxpress.measure.decoding import open_model
from onnxpress.results import Check
from onnxpress.tasks.frontend import Runner

# Another processor rounds differently, which moves a quantized answer about as far as quantizing did.
_LEEWAY_DB, _ENOUGH_DB = 6.0, 70.0


class StoredAnswers:
    def __init__(self, bundle: Bundle) -> None:
        self._bundle, self.frontend = bundle, bundle.frontend()
        references = read_references(bundle.folder)
        self.samples, self._expected = [sample for sample, _ in references], [values for _, values in references]

    def name(self, precision: str) -> str:
        return f"{precision} on {len(self.samples)} stored answers"

    def runner(self, precision: str, open_file: Callable[[Path], Runner]) -> Runner:
        """The model in one precision. `open_file` opens an ONNX file in the engine that is to be checked."""
        return open_model(self._bundle.model_path(precision), self.frontend.task.generates, open_file)

    def check(self, precision: str, run: Runner) -> Check:
        if not self.samples:
            return Check(self.name(precision), None, note="it loads, but the bundle was built without running it")
        built = self._bundle.manifest.models[precision].reference_db
        db = decibels(self._expected, (answer.values for answer in self.frontend.answers(run, self.samples)))
        if built is None:
            return Check(
                self.name(precision), None, db, "it was not run when built, so there is no figure to hold it to"
            )
        passed = db >= min(built - _LEEWAY_DB, _ENOUGH_DB)
        return Check(self.name(precision), passed, db, "" if passed else f"it reached {built:.1f} dB when built")
