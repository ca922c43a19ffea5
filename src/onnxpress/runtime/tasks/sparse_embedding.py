"""Sparse embedding, as in SPLADE (Formal et al. 2021): a weight for each vocabulary token, most of them zero."""

from __future__ import annotations

import dataclasses

import numpy as np

from onnxpress.answer_kinds import SPARSE
from onnxpress.call import Feature
from onnxpress.results import Prediction
from onnxpress.runtime.answer import Answer
from onnxpress.runtime.processors.processor import Processor
from onnxpress.runtime.tasks import feature_extraction


def _predict(answer: Answer, processor: Processor) -> Prediction:
    ids = np.flatnonzero(answer.values)
    if (most := processor.settings.most_active) is not None:
        ids = np.sort(ids[np.argsort(-answer.values[ids], kind="stable")[:most]])
    return Prediction(sparse=dict(zip(ids.tolist(), answer.values[ids].tolist(), strict=True)))


TASK = dataclasses.replace(
    feature_extraction.TASK,
    name="sparse-embedding",
    hub_name=feature_extraction.TASK.name,
    outputs=("sparse_embedding",),
    token_outputs=(),
    read=lambda outputs: outputs["sparse_embedding"],
    predict=_predict,
    answer=SPARSE,
    takes_any_graph=False,
    features=(Feature.LENGTHS,),
    usage=dataclasses.replace(feature_extraction.TASK.usage, browser_arguments=None),
)
