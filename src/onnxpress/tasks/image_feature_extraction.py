"""A vector for an image."""

from __future__ import annotations

from tokenizers import Encoding

from onnxpress.graph.tensors import Array
from onnxpress.results import Prediction
from onnxpress.samples.sample import Kind
from onnxpress.tasks.scoring import cosine
from onnxpress.tasks.task import Task, Tensors, Usage, Vocabulary


def _read(outputs: Tensors, tokens: Encoding | None, vocabulary: Vocabulary) -> Array:
    for name in ("image_embeds", "pooler_output"):  # other exporters use the second
        if name in outputs:
            return outputs[name].ravel()
    first_token: Array = outputs["last_hidden_state"][0]
    return first_token


TASK = Task(
    "image-feature-extraction",
    Kind.IMAGE,
    "AutoModel",
    outputs=("image_embeds",),
    read=_read,
    predict=lambda answer, vocabulary: Prediction(vector=tuple(answer.values.tolist())),
    measure="cosine",
    agreement=cosine,
    budget=0.99,
    usage=Usage('["photo.jpg"]', "vector", browser_arguments='["photo.jpg"]'),
    embeds=True,
)
