"""Any other model: arrays in and arrays out."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import numpy as np

from onnxpress.graph.tensors import Array
from onnxpress.results import Prediction
from onnxpress.samples.sample import Kind
from onnxpress.tasks.scoring import cosine
from onnxpress.tasks.task import Answer, Task, Usage, Vocabulary


def _worst_cosine(expected: Sequence[Answer], actual: Sequence[Answer]) -> float:
    """Of the output that agrees least, since a loud output would hide a quiet one."""

    def by_output(answers: Sequence[Answer]) -> Iterator[list[Answer]]:
        parts = ([Answer(part, a.sample) for part in np.split(a.values, a.ends[:-1])] for a in answers)
        return map(list, zip(*parts, strict=True))

    return min(map(cosine, by_output(expected), by_output(actual)))


def _predict(answer: Answer, vocabulary: Vocabulary) -> Prediction:
    return Prediction(outputs={name: _plain(array) for name, array in (answer.outputs or {}).items()})


def _plain(output: Array | list[object]) -> list[object]:
    if isinstance(output, list):  # a sequence of arrays or of maps
        return [item.tolist() if isinstance(item, np.ndarray) else item for item in output]
    return list(np.atleast_1d(output).tolist())


TASK = Task(
    "tensors",
    Kind.FEED,
    "",
    outputs=(),
    read=lambda outputs, tokens, vocabulary: np.concatenate([outputs[name].ravel() for name in sorted(outputs)]),
    predict=_predict,
    measure="cosine",
    agreement=_worst_cosine,
    budget=0.99,
    usage=Usage('["inputs.npz"]', "outputs"),
)
