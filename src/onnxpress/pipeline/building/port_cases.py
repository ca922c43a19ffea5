"""Write reference/cases.json: a few of our own inputs with their token ids and answers, for testing a port."""

from __future__ import annotations

import dataclasses
import itertools
import wave
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from onnxpress.call import Call
from onnxpress.errors import OnnxpressError
from onnxpress.evaluation.trials import LONGEST_STREAMED, longest_tried
from onnxpress.json_files import strict_json
from onnxpress.pipeline.building.job import Job
from onnxpress.results import BuildResult
from onnxpress.runtime.bundle import open_bundle
from onnxpress.runtime.engines import ONNX_RUNTIME
from onnxpress.runtime.media.audio import open_audio
from onnxpress.runtime.media.images import open_image
from onnxpress.runtime.model import open_model
from onnxpress.runtime.processors.generation import DecoderProcessor
from onnxpress.runtime.processors.processor import Processor
from onnxpress.runtime.sample import Sample
from onnxpress.runtime.tensors import Runner, Tensors
from onnxpress.runtime.verification import least_db

CASES = "reference/cases.json"
_SHORT_CASES, _NEW_TOKENS = 3, 8
_MOST_FLOATS = 4096  # larger arrays, such as pixels or a value for each token, are left out
_MOST_CHARACTERS = 25 * _MOST_FLOATS  # the same limit for a prediction's field, in JSON
_LONGEST_RUN = 2048  # tokens; a longer case gets its ids and no answer


def write_port_cases(bundle: Path, job: Job, result: BuildResult) -> None:
    """The answers are those of the bundle's default file in ONNX Runtime. There are none if it was never run."""
    opened = open_bundle(bundle)
    precision, processor = opened.default_precision, opened.processor()
    entry, run = opened.manifest.models[precision], None
    if any(file.precision == precision and file.fidelity for file in result.files):
        run = open_model(bundle, precision, (), job.options.threads, ONNX_RUNTIME).run
    generating = {"max_new_tokens": _NEW_TOKENS, "temperature": 0} if processor.generates else {}
    longest = LONGEST_STREAMED if job.why_streamed else min(_LONGEST_RUN, longest_tried(job.source))
    names, cases = [spec.name for spec in job.source.inputs], []
    for number, sample in enumerate(_samples(job, processor)):
        runs = run is not None and processor.token_count(sample) <= longest
        answered = _answered(processor, run if runs else None, sample, generating, names)
        cases.append(_described(sample, bundle / CASES, number) | answered)
    db = None if entry.reference_db is None else round(least_db(entry.reference_db), 1)
    head = {"task": result.task, "precision": precision, "file": entry.path, "least_db": db, "options": generating}
    rows = ",\n".join(strict_json(case, ensure_ascii=False) for case in cases)
    (bundle / CASES).write_bytes(f'{strict_json(head)[:-1]}, "cases": [\n{rows}\n]}}\n'.encode())


def _samples(job: Job, processor: Processor) -> Iterator[Sample]:
    """The references are built-in or made up, and never the user's."""
    short = [dataclasses.replace(sample, continuation=None) for sample in job.split.references[:_SHORT_CASES]]
    yield from short
    text = processor.text_settings
    if text is not None and processor.task.kind.is_text and not isinstance(processor, DecoderProcessor):
        field, first = "text" if short[0].text_pair is None else "text_pair", short[0]
        filler = itertools.islice(itertools.cycle(("and", "so", "on", "to", "the", "end")), text.max_length)
        yield dataclasses.replace(first, **{field: " ".join([getattr(first, field), *filler])})  # type: ignore[arg-type]


def _described(sample: Sample, cases: Path, number: int) -> dict[str, Any]:
    """Return the case's raw input. An image or a recording is saved beside the file, and named in it."""
    if sample.image is not None:
        open_image(sample.image).save(path := cases.with_name(f"{number}.png"))
        return {"image": path.name}
    if sample.audio is not None:
        sound = open_audio(sample.audio)
        with wave.open(str(path := cases.with_name(f"{number}.wav")), "wb") as file:
            file.setparams((1, 2, sound.rate, 0, "NONE", ""))
            file.writeframes(np.clip(sound.waveform * 32768, -32768, 32767).round().astype("<i2").tobytes())
        return {"audio": path.name}
    given = {"text": sample.text, "text_pair": sample.text_pair, "prompt_name": "query" if sample.is_query else None}
    return {name: value for name, value in given.items() if value is not None}


def _answered(
    processor: Processor, run: Runner | None, sample: Sample, options: dict[str, Any], names: list[str]
) -> dict[str, Any]:
    """Return each call of the graph that the sample takes, and its prediction."""
    calls: list[dict[str, Any]] = []

    def recording(feed: Tensors) -> Tensors:
        assert run is not None
        outputs = run(feed)
        calls.append({"inputs": _listed(feed, names), "outputs": _listed(outputs, list(outputs))})
        return outputs

    if run is None or processor.generates:  # a generator calls its graph once for each token
        calls += [{"inputs": _listed(batch.feed, names)} for batch in processor.batches([sample], 1)]
    if run is None:
        return {"calls": calls}
    try:
        (prediction,) = processor.predict(
            run if processor.generates else recording, [sample], Call(batch_size=1, **options)
        )
    except OnnxpressError as error:  # as for a shape beyond those that were checked
        return {"refusal": str(error)}
    fields = ((name, value) for name, value in vars(prediction).items() if value is not None)
    shown = {name: value for name, value in fields if len(strict_json(value)) <= _MOST_CHARACTERS}
    return {"calls": calls, "prediction": shown}


def _listed(arrays: Tensors, names: list[str]) -> dict[str, Any]:
    kept = ((name, array) for name, array in arrays.items() if name in names and isinstance(array, np.ndarray))
    return {name: array.tolist() for name, array in kept if array.dtype.kind in "iub" or array.size <= _MOST_FLOATS}
