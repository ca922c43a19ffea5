"""Give a job's samples the original's own continuations. Text that it writes itself is what it will be run on."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

from onnxpress.pipeline.sampling import Split
from onnxpress.samples.sample import Sample
from onnxpress.sources.source import Source
from onnxpress.tasks.frontend import Frontend
from onnxpress.tasks.generation.feeders import GeneratingFeeder
from onnxpress.tasks.generation.generator import COMPARED_POSITIONS, Generator
from onnxpress.tasks.generation.writing import continued

_TOKENS = 24


def with_continuations(
    frontend: Frontend, original: object, samples: Sequence[Sample], tokens: int = _TOKENS
) -> list[Sample]:
    """`samples` as they are, unless the task generates."""
    if not isinstance(frontend.feeder, GeneratingFeeder) or not isinstance(original, Generator):
        return list(samples)
    return continued(frontend.feeder, original, samples, tokens)


def continued_split(source: Source, split: Split, for_tuning: bool) -> Split:
    """A sample that serves several ends stays one sample."""
    if not for_tuning:  # a streamed original reads all its weights for each token, so it writes no more than is needed
        split = dataclasses.replace(split, calibration=[], steering=[], unlike=[])
    parts = (split.calibration, split.steering, split.unlike, split.held_out, split.references)
    samples = list(dict.fromkeys(sample for part in parts for sample in part))
    longer = with_continuations(source.frontend, source.run, samples, _TOKENS if for_tuning else COMPARED_POSITIONS)
    new = dict(zip(samples, longer, strict=True))
    calibration, steering, unlike, held_out, references = ([new[sample] for sample in part] for part in parts)
    return dataclasses.replace(
        split, calibration=calibration, steering=steering, unlike=unlike, held_out=held_out, references=references
    )
