"""The fallback task for any other model: arrays in and arrays out."""

from __future__ import annotations

import dataclasses
import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from onnxpress.answer_kinds import OUTPUTS
from onnxpress.call import BATCH_SIZE, Call
from onnxpress.errors import OnnxpressError
from onnxpress.results import Prediction
from onnxpress.runtime.answer import Answer
from onnxpress.runtime.media.arrays import read_arrays
from onnxpress.runtime.padding import at_real_tokens, read_paddings
from onnxpress.runtime.processors.model_files import ModelFiles
from onnxpress.runtime.processors.processor import Batch, Processor, Task, Usage
from onnxpress.runtime.sample import ARRAYS, Sample
from onnxpress.runtime.tasks.scoring import COSINE, cosine
from onnxpress.runtime.tensors import Array, Tensors


class ArrayProcessor(Processor):
    """Passes arrays straight to the graph. Each sample is a whole batch of the graph's inputs."""

    def __init__(self, task: Task, files: ModelFiles) -> None:
        super().__init__(task, files)
        self.paddings = read_paddings(self.config)

    def sample(self, item: object, call: Call) -> Sample:
        if isinstance(item, Mapping):
            return Sample(feed={name: np.asarray(array) for name, array in item.items()})
        if isinstance(item, str | os.PathLike):
            return Sample(feed=read_arrays(Path(item)))
        raise self._refusal(item, ".npz files, or mappings of arrays")

    def batches(self, samples: Sequence[Sample], size: int = BATCH_SIZE) -> Iterator[Batch]:
        return (Batch([index], sample.feed or {}, [None]) for index, sample in enumerate(samples))

    def answer(self, sample: Sample, batch: Batch, outputs: Tensors, row: int) -> Answer:
        ends = tuple(itertools.accumulate(array.size for array in self.row(batch, outputs, row).values()))
        return dataclasses.replace(super().answer(sample, batch, outputs, row), outputs=outputs, ends=ends)

    def row(self, batch: Batch, outputs: Tensors, row: int) -> Tensors:
        """Return the numeric outputs without their padding, sorted by name."""
        numbers = {
            name: at_real_tokens(array, batch.feed, self.paddings)
            for name, array in sorted(outputs.items())
            if isinstance(array, np.ndarray) and array.dtype.kind in "fiub"
        }
        if not numbers:
            raise OnnxpressError(
                f"None of the outputs {', '.join(outputs)} is an array of numbers, so nothing can be measured. "
                "Export the model with plain tensors as outputs, or use `onnxpress quantize`."
            )
        return numbers


def _worst_cosine(expected: Sequence[Answer], actual: Sequence[Answer]) -> float:
    """Return the cosine of the output that agrees least, since an output with large values would hide a small one."""

    def by_output(answers: Sequence[Answer]) -> Iterator[list[Answer]]:
        parts = ([Answer(part, a.sample) for part in np.split(a.values, a.ends[:-1])] for a in answers)
        return map(list, zip(*parts, strict=True))

    return min(map(cosine, by_output(expected), by_output(actual)))


def _predict(answer: Answer, processor: Processor) -> Prediction:
    return Prediction(outputs={name: _plain(array) for name, array in (answer.outputs or {}).items()})


def _plain(output: Array | list[object]) -> list[object]:
    if isinstance(output, list):  # a sequence of arrays or of maps
        return [item.tolist() if isinstance(item, np.ndarray) else item for item in output]
    return list(np.atleast_1d(output).tolist())


TASK = Task(
    name="tensors",
    processor=ArrayProcessor,
    columns=ARRAYS,
    outputs=(),
    read=lambda outputs: np.concatenate([array.ravel() for array in outputs.values()]),
    predict=_predict,
    answer=OUTPUTS,
    metric=dataclasses.replace(COSINE, agreement=_worst_cosine),
    usage=Usage('["inputs.npz"]'),
)
