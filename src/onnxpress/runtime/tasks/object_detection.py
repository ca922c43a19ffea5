"""Object detection with a model that predicts a fixed set of boxes, as DETR does (Carion et al. 2020)."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from PIL import Image

from onnxpress.answer_kinds import BOXES
from onnxpress.call import BATCH_SIZE, Call, Feature
from onnxpress.results import Box, Prediction
from onnxpress.runtime.answer import Answer, Metric
from onnxpress.runtime.media.images import open_image
from onnxpress.runtime.processors.image import ImageProcessor, ImageTransform, dummy_image
from onnxpress.runtime.processors.model_files import ModelFiles
from onnxpress.runtime.processors.processor import Batch, Processor, Task, Usage
from onnxpress.runtime.sample import Columns, Kind, Sample
from onnxpress.runtime.tasks.scoring import label_name, sigmoid, softmax
from onnxpress.runtime.tensors import Array, Runner, Tensors

THRESHOLD = 0.5  # as the Transformers pipeline has it
SIDE_MULTIPLE = "side_multiple"  # our own key in preprocessor_config.json
_SAME_BOX_IOU, _SAME_SCORE_SHARE = 0.7, 0.7


class WholeImageTransform(ImageTransform):
    """Resizes within a shortest and a longest edge, keeping the aspect ratio."""

    def _resized(self, image: Image.Image) -> Image.Image:
        size = self._config["size"]
        if not size.get("shortest_edge"):
            return super()._resized(image)
        short, long, multiple = min(image.size), max(image.size), self._config.get(SIDE_MULTIPLE, 1)
        edge = size["shortest_edge"]
        if size.get("longest_edge") and long / short * edge > size["longest_edge"]:
            edge = size["longest_edge"] * short / long
        sides = (short, long) if round(edge) == short else (round(edge), int(edge * long / short))
        short, long = (max(side - side % multiple, multiple) for side in sides)
        return image.resize((short, long) if image.width < image.height else (long, short), self._method)


class DetectionProcessor(ImageProcessor):
    """An answer has a row for each predicted box: its score for each class, then its centre and size from 0 to 1."""

    features = (Feature.BOXES,)

    def __init__(self, task: Task, files: ModelFiles) -> None:
        super().__init__(task, files)
        self.transform = WholeImageTransform(files.json("preprocessor_config.json"))

    def batches(self, samples: Sequence[Sample], size: int = BATCH_SIZE) -> Iterator[Batch]:
        """Run one image at a time. Padding to a common size would change the answers, and one image is work enough."""
        return super().batches(samples, 1)

    def row(self, batch: Batch, outputs: Tensors, row: int) -> Tensors:
        logits = outputs["logits"][row].astype(np.float32)
        # Under a softmax, the last class is "no object".
        scores = sigmoid(logits) if self.settings.activation == "sigmoid" else softmax(logits)[:, :-1]
        return {"boxes": np.hstack([scores, outputs["pred_boxes"][row]])}

    def predict(self, run: Runner, samples: Sequence[Sample], call: Call) -> list[Prediction]:
        threshold = THRESHOLD if call.threshold is None else call.threshold
        return [_predict(answer, self, threshold) for answer in self.answers(run, samples)]

    def trial_feeds(self) -> Mapping[str, Tensors]:
        feeds = {}
        for count, size in ((1, (301, 223)), (1, (40, 333)), (2, (500, 90))):
            pixels = np.stack([self.transform.encode(dummy_image(size, seed)) for seed in range(count)])
            feeds["{} x {} x {} x {}".format(*pixels.shape)] = {"pixel_values": pixels}
        return feeds


def _corners(values: Array) -> Array:
    centres, sizes = values[:, -4:-2], values[:, -2:]
    return np.hstack([centres - sizes / 2, centres + sizes / 2])


def _predict(answer: Answer, processor: Processor, threshold: float = THRESHOLD) -> Prediction:
    scores, corners = answer.values[:, :-4], _corners(answer.values) * (open_image(answer.sample.image or "").size * 2)
    if processor.settings.activation != "sigmoid":  # then a box has only its best class
        scores = np.where(np.arange(scores.shape[1]) == scores.argmax(1)[:, None], scores, 0)
    best = np.argsort(-scores, axis=None, kind="stable")[: processor.settings.most_active]
    found = (divmod(int(place), scores.shape[1]) for place in best if scores.flat[place] > threshold)
    return Prediction(
        boxes=tuple(
            Box(label_name(label, processor.labels), float(scores[box, label]), *corners[box].tolist())
            for box, label in found
        ),
        truncated=processor.is_truncated(answer.sample),
    )


def _decisions(processor: Processor) -> dict[str, object]:
    settings = processor.settings
    return {"activation": settings.activation, "threshold": THRESHOLD, "most_active": settings.most_active}


def _overlaps(box: Array, others: Array) -> Array:
    """Return the intersection over union of `box` with each of `others`."""
    shared = np.clip(np.minimum(box[2:], others[:, 2:]) - np.maximum(box[:2], others[:, :2]), 0, None).prod(1)
    union = (box[2:] - box[:2]).prod() + (others[:, 2:] - others[:, :2]).prod(1) - shared
    return np.where((others == box).all(1), 1, shared / np.maximum(union, 1e-30))


def _matches(own: Array, other: Array) -> Iterator[bool]:
    """Yield whether the other model matches each box over the threshold. The best box counts even if it is below."""
    scores, corners, theirs = own[:, :-4], _corners(own), _corners(other)
    is_free, best = np.ones(other[:, :-4].shape, bool), np.argsort(-scores, axis=None, kind="stable")
    for place in best[: max(int((scores > THRESHOLD).sum()), 1)]:
        box, label = divmod(int(place), scores.shape[1])
        may_match = is_free[:, label] & (other[:, label] >= _SAME_SCORE_SHARE * scores[box, label])
        overlaps = _overlaps(corners[box], theirs) * may_match
        is_free[overlaps.argmax(), label] &= overlaps.max() < _SAME_BOX_IOU
        yield bool(overlaps.max() >= _SAME_BOX_IOU)


def _same_boxes(expected: Sequence[Answer], actual: Sequence[Answer]) -> float:
    """Return the share of matched boxes, in both directions, so that an extra box costs as much as a missing one."""
    pairs = [(a.values, b.values) for a, b in zip(expected, actual, strict=True)]
    return float(np.mean([found for a, b in pairs for found in (*_matches(a, b), *_matches(b, a))]))


TASK = Task(
    name="object-detection",
    processor=DetectionProcessor,
    columns=Columns(Kind.IMAGE, ("image",)),
    outputs=("logits", "pred_boxes"),
    read=lambda outputs: outputs["boxes"],
    predict=_predict,
    answer=BOXES,
    metric=Metric("box agreement", _same_boxes, 0.93, "{value:.1%} of the boxes matched in {samples}"),
    has_labels=True,
    decisions=_decisions,
    usage=Usage('["photo.jpg"], threshold=0.9', browser_arguments='"photo.jpg", { threshold: 0.9 }'),
)
