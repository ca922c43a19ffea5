"""Any other model: arrays in and arrays out."""

from __future__ import annotations

import numpy as np

from onnxpress.results import Prediction
from onnxpress.samples.sample import Kind
from onnxpress.tasks.scoring import cosine
from onnxpress.tasks.task import Answer, Task, Vocabulary


def _predict(answer: Answer, vocabulary: Vocabulary) -> Prediction:
    return Prediction(outputs={name: np.atleast_1d(array).tolist() for name, array in (answer.outputs or {}).items()})


TASK = Task(
    "tensors",
    Kind.FEED,
    "",
    outputs=(),
    read=lambda outputs, tokens, vocabulary: np.concatenate([outputs[name].ravel() for name in sorted(outputs)]),
    predict=_predict,
    measure="cosine",
    agreement=cosine,
    budget=0.99,
)
