"""Compare a finished bundle with the model's own library, such as Transformers, on raw inputs.

Every other check uses onnxpress's pre- and post-processing on both sides, so only this one can find a bug in it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import tempfile
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

import numpy as np

from onnxpress.answer_kinds import AnswerKind
from onnxpress.call import Call
from onnxpress.errors import OnnxpressError, first_line
from onnxpress.evaluation.fidelity import Reference
from onnxpress.evaluation.library_cases import Case, library_cases
from onnxpress.export.source import Library
from onnxpress.results import Check, Prediction
from onnxpress.runtime.media.audio import Recording
from onnxpress.runtime.processors.processor import Processor
from onnxpress.runtime.sample import Sample
from onnxpress.runtime.tensors import Runner, sqnr

Ask = Callable[[Sequence[object], Call], list[Prediction]]  # a bundle's predictions for raw inputs
_ROUNDING_DB = 1.0


def check_against(
    library: Library, processor: Processor, original: Runner, files: Mapping[str, Callable[[], Ask]], longest: int
) -> list[Check]:
    """Compare the bundle's `processor`, and each of its `files`, with `library` on up to about `longest` tokens.

    The processor with the original model must match the library closely, which is a far sharper test than a quantized
    file allows. Each file must then be as close to the library as it is to the original.
    """
    with tempfile.TemporaryDirectory(prefix="onnxpress-") as scratch:
        cases = list(library_cases(library, processor, longest, Path(scratch)))
        comparer = _Comparer(library, processor, original)
        checks = [comparer.check_case(case) for case in cases]
        if comparer.answered:
            checks += [comparer.check_file(precision, open_file) for precision, open_file in files.items()]
    if library.network is not None:  # a few generated tokens could hide a small change in the weights
        samples = [processor.sample(_raw(sample), Call()) for sample in cases[0].samples]
        db = Reference.of(library.network, processor, samples).db(processor.answers(original, samples))
        note = "" if db >= library.least_db else "the merged weights are not the adapter's"
        checks.append(Check("next-token logits", db >= library.least_db, db, note))
    # The token limits are compared as numbers, since a text that long may be too slow to run.
    if library.max_length is not None and processor.text_settings and processor.task.kind.is_text:
        ours, theirs = processor.text_settings.max_length, library.max_length
        note = "" if ours == theirs else f"the bundle cuts texts at {ours:,} tokens, and the library at {theirs:,}"
        checks.append(Check("the length limit", ours == theirs, note=note))
    return checks


class _Comparer:
    """Compares the processor with the library case by case, and then each file on the cases that both answered."""

    def __init__(self, library: Library, processor: Processor, original: Runner) -> None:
        self._library, self._processor, self._original = library, processor, original
        self.answered: list[tuple[Case, list[Prediction], list[Prediction]]] = []  # the library's, then the processor's

    def check_case(self, case: Case) -> Check:
        library = self._library
        if case.why_not:
            return Check(case.name, None, note=case.why_not)
        try:
            theirs = library.answer(case.samples, dataclasses.replace(case.call, batch_size=1), self._original)
        except Exception as error:  # another library may raise anything
            return Check(case.name, None, note=f"the library fails on it: {first_line(error)}")
        try:
            ours = self._processor(self._original, list(map(_raw, case.samples)), case.call)
        except OnnxpressError as error:
            return Check(case.name, False, note=str(error))
        db = self._db(case, theirs, ours)
        if db < library.least_db and case.call.batch_size > 1:  # the library's own answers may depend on padding
            with contextlib.suppress(Exception):  # for example without a padding token; its unbatched answers stand
                theirs = library.answer(case.samples, case.call, self._original) or theirs
            db = self._db(case, theirs, ours)
        self.answered.append((case, theirs, ours))
        passed = db >= library.least_db
        return Check(case.name, passed, db, "" if passed else "the bundle prepares or reads them differently")

    def check_file(self, precision: str, open_file: Callable[[], Ask]) -> Check:
        name, figures = f"{precision} through load", []
        try:
            ask = open_file()
            for case, theirs, ours in self.answered:
                found = ask(list(map(_raw, case.samples)), case.call)
                figures.append((self._db(case, theirs, found), self._db(case, ours, found)))
        except OnnxpressError as error:
            return Check(name, False, note=str(error))
        # Two errors that are each just within the tolerance may add up to twice that, which is 6 dB.
        passed = all(db >= min(own, self._library.least_db) - 6 - _ROUNDING_DB for db, own in figures)
        return Check(name, passed, min(db for db, _ in figures), "" if passed else "its answers are not the library's")

    def _db(self, case: Case, expected: Sequence[Prediction], actual: Sequence[Prediction]) -> float:
        """Return the SQNR over the case's inputs. A label, span or text that one side lacks counts as zero there."""
        kind, left, right = self._processor.task.answer, [], []
        for sample, theirs, ours in zip(case.samples, expected, actual, strict=True):
            a, b = (_numbers(kind, self._library.comparable(sample, prediction)) for prediction in (theirs, ours))
            left.append(np.array([a.get(key, 0.0) for key in {**a, **b}]))
            right.append(np.array([b.get(key, 0.0) for key in {**a, **b}]))
        return sqnr(left, right)


def _raw(sample: Sample) -> object:
    """Convert `sample` to the raw input that a user would pass to a loaded model."""
    if isinstance(sample.audio, Recording):
        return {"array": sample.audio.waveform, "sampling_rate": sample.audio.rate}
    if sample.text is None:
        return sample.audio or sample.image
    return sample.text if sample.text_pair is None else (sample.text, sample.text_pair)


def _numbers(kind: AnswerKind, prediction: Prediction) -> dict[object, float]:
    seen: Counter[object] = Counter()
    numbers: dict[object, float] = {}
    for name, number in kind.numbers(kind.of(prediction)):  # two classes or two tokens may be spelled alike
        seen[name] += 1
        numbers[name, seen[name]] = float(number)
    return numbers
