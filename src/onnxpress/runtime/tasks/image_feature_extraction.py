"""Image embedding: one vector for each image."""

from __future__ import annotations

from onnxpress.answer_kinds import VECTOR
from onnxpress.call import Feature
from onnxpress.runtime.processors.image import ImageProcessor
from onnxpress.runtime.processors.processor import Task, Usage
from onnxpress.runtime.sample import IMAGES
from onnxpress.runtime.tasks.scoring import COSINE, embed
from onnxpress.runtime.tensors import Array, Tensors


def _read(outputs: Tensors) -> Array:
    for name in ("image_embeds", "pooler_output"):  # other exporters use the second
        if name in outputs:
            return outputs[name].ravel()
    first_token: Array = outputs["last_hidden_state"][0]
    return first_token


TASK = Task(
    name="image-feature-extraction",
    processor=ImageProcessor,
    columns=IMAGES,
    outputs=("image_embeds",),
    read=_read,
    predict=embed,
    answer=VECTOR,
    metric=COSINE,
    takes_any_graph=True,
    features=(Feature.VECTORS,),
    usage=Usage('["photo.jpg"]', browser_arguments='["photo.jpg"]'),
)
