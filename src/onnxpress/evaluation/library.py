"""Hold a finished bundle to the answers that the model's own library gives to raw inputs.

Every other check feeds the original and the new file through our own processor. Only this one can show that wrong.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from onnxpress.data.built_in import built_in_samples
from onnxpress.errors import OnnxpressError, first_line
from onnxpress.export.source import Library
from onnxpress.results import Check, Prediction
from onnxpress.runtime.media.audio import Recording, open_audio
from onnxpress.runtime.processors.processor import Call, Processor
from onnxpress.runtime.sample import Kind, Sample
from onnxpress.runtime.tensors import Runner, sqnr

Ask = Callable[[Sequence[object], Call], list[Prediction]]  # a bundle's predictions for raw inputs
_SHORT_INPUTS, _NEW_TOKENS, _MOST_PROMPTS, _ROUNDING_DB = 3, 6, 4, 1.0


@dataclass(frozen=True)
class _Case:
    name: str
    samples: Sequence[Sample]
    call: Call


def check_against(
    library: Library, processor: Processor, original: Runner, files: Mapping[str, Callable[[], Ask]], longest: int
) -> list[Check]:
    """`processor` is the finished bundle's, and `files` open it with `load`. No input has much over `longest` tokens.

    The processor around the original must match the library closely. That is a far sharper test than a quantized file
    allows. Each file must then be as close to the library as it is to the original.
    """
    checks, answered = [], list[tuple[_Case, list[Prediction], list[Prediction]]]()
    for case in _cases(library, processor, longest):
        try:
            theirs = library.answer(case.samples, dataclasses.replace(case.call, batch_size=1), original)
        except Exception as error:  # another library may raise anything
            checks.append(Check(case.name, None, note=f"the library fails on it: {first_line(error)}"))
            continue
        try:
            ours = processor(original, list(map(_raw, case.samples)), case.call)
        except OnnxpressError as error:
            checks.append(Check(case.name, False, note=str(error)))
            continue
        db = _closeness(library, case, theirs, ours)
        if db < library.least_db and case.call.batch_size > 1:  # the library's own answers may depend on padding
            theirs = _batched(library, case, original) or theirs
            db = _closeness(library, case, theirs, ours)
        passed = db >= library.least_db
        checks.append(Check(case.name, passed, db, "" if passed else "the bundle prepares or reads them differently"))
        answered.append((case, theirs, ours))
    return checks + [_check_file(library, name, open_file, answered) for name, open_file in files.items() if answered]


def _check_file(
    library: Library,
    precision: str,
    open_file: Callable[[], Ask],
    answered: Sequence[tuple[_Case, list[Prediction], list[Prediction]]],
) -> Check:
    name, figures = f"{precision} through load", []
    try:
        ask = open_file()
        for case, theirs, ours in answered:
            found = ask(list(map(_raw, case.samples)), case.call)
            figures.append((_closeness(library, case, theirs, found), _closeness(library, case, ours, found)))
    except OnnxpressError as error:
        return Check(name, False, note=str(error))
    # Two errors that are each just within the tolerance may add up to twice that, which is 6 dB.
    passed = all(db >= min(own, library.least_db) - 6 - _ROUNDING_DB for db, own in figures)
    return Check(name, passed, min(db for db, _ in figures), "" if passed else "its answers are not the library's")


def _batched(library: Library, case: _Case, original: Runner) -> list[Prediction] | None:
    try:
        return library.answer(case.samples, case.call, original)
    except Exception:  # as without a padding token; its answers one at a time then stand
        return None


def _cases(library: Library, processor: Processor, longest: int) -> Iterator[_Case]:
    kind, text = processor.task.kind, processor.text_settings
    pool = built_in_samples(kind).samples
    # Two libraries draw different random numbers, so only the likeliest tokens can be compared.
    alone = Call(batch_size=1, max_new_tokens=_NEW_TOKENS, temperature=0) if processor.generates else Call(batch_size=1)

    def suited(samples: Sequence[Sample]) -> list[Sample]:
        return [processor.suited(library.suited(sample)) for sample in samples]

    short = suited(pool[:_SHORT_INPUTS])
    if text is not None and kind in (Kind.TEXT, Kind.PAIR):
        short = suited([_fitted(sample, processor, text.max_length // 2) for sample in pool[:_SHORT_INPUTS]])
    elif kind is Kind.AUDIO:
        short = [_one_chunk(sample, processor) for sample in short]
    yield _Case("short inputs, one at a time", short, alone)
    yield _Case("short inputs in a batch", short, dataclasses.replace(alone, batch_size=len(short)))
    yield from (_Case(name, short, call) for name, call in library.further_calls.items())
    if text is None or kind not in (Kind.TEXT, Kind.PAIR):
        return
    if library.reads_long:
        words = itertools.cycle(word for sample in pool for word in (sample.text_pair or sample.text or "").split())
        long = " ".join(itertools.islice(words, text.max_length + 8 if text.max_length <= longest else longest // 4))
        sample = Sample(pool[0].text, long) if kind is Kind.PAIR else Sample(long)
        yield _Case("a long input", suited([sample]), alone)
    if kind is Kind.TEXT and "query" in processor.options and library.takes_pairs:
        yield _Case("a pair of texts", [Sample(short[0].text, short[1].text)], alone)
    for number, name in enumerate([name for name, prompt in text.prompts.items() if prompt][:_MOST_PROMPTS], 1):
        yield _Case(f"named prompt {number}", short[:1], dataclasses.replace(alone, prompt_name=name))
    if processor.generates and text.chat_template:
        yield _Case("a chat message", [Sample("Hello.")], dataclasses.replace(alone, chat=True))


def _fitted(sample: Sample, processor: Processor, most: int) -> Sample:
    """Cut down until the model has room for it twice, so that there is room for what a model generates too."""

    def halved(text: str | None) -> str | None:
        return text and text[: max(len(text) // 2, 1)].strip()

    while len(sample.text or "") > 1 and next(processor.batches([sample])).feed["input_ids"].shape[1] > most:
        sample = Sample(halved(sample.text), halved(sample.text_pair))
    return sample


def _one_chunk(sample: Sample, processor: Processor) -> Sample:
    while processor.is_truncated(sample):
        sound = open_audio(sample.audio or "")
        sample = Sample(audio=Recording(sound.waveform[: len(sound.waveform) // 2], sound.rate))
    return sample


def _raw(sample: Sample) -> object:
    """As a caller would give it."""
    if isinstance(sample.audio, Recording):
        return {"array": sample.audio.waveform, "sampling_rate": sample.audio.rate}
    if sample.text is None:
        return sample.audio or sample.image
    return sample.text if sample.text_pair is None else (sample.text, sample.text_pair)


def _closeness(library: Library, case: _Case, expected: Sequence[Prediction], actual: Sequence[Prediction]) -> float:
    """The SQNR over the case's inputs. A label, a span or a text that one side lacks counts as zero there."""
    left, right = [], []
    for sample, theirs, ours in zip(case.samples, expected, actual, strict=True):
        a, b = (_numbers(library.comparable(sample, prediction)) for prediction in (theirs, ours))
        left.append(np.array([a.get(key, 0.0) for key in {**a, **b}]))
        right.append(np.array([b.get(key, 0.0) for key in {**a, **b}]))
    return sqnr(left, right)


def _numbers(prediction: Prediction) -> dict[object, float]:
    named: list[tuple[object, float]] = [(label.label, label.score) for label in prediction.labels or ()]
    named += [((span.text, span.start, span.end, span.label), span.score) for span in prediction.spans or ()]
    named += enumerate(prediction.vector or ())
    named += (prediction.sparse or {}).items()
    named += [((row, at), x) for row, vector in enumerate(prediction.vectors or ()) for at, x in enumerate(vector)]
    for label, *numbers_of_box in map(dataclasses.astuple, prediction.boxes or ()):
        named += [((label, at), number) for at, number in enumerate(numbers_of_box)]
    named += [] if prediction.score is None or prediction.labels else [("score", prediction.score)]
    named += [] if prediction.text is None else [(prediction.text, 1.0)]
    seen: Counter[object] = Counter()
    numbers = {}
    for name, number in named:  # two classes or two tokens may be spelled alike
        seen[name] += 1
        numbers[name, seen[name]] = float(number)
    return dict(numbers.items())
