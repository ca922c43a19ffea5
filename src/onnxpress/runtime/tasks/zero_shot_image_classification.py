"""Zero-shot image classification with a dual encoder for texts and images, such as CLIP."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterator, Mapping, Sequence

from onnxpress.answer_kinds import LABELS
from onnxpress.call import BATCH_SIZE, Call, Feature
from onnxpress.results import Prediction
from onnxpress.runtime.answer import Answer, Metric
from onnxpress.runtime.processors.candidates import CandidatesProcessor, built_in_candidates, checked_candidates
from onnxpress.runtime.processors.image import ImageProcessor, dummy_image
from onnxpress.runtime.processors.model_files import ModelFiles
from onnxpress.runtime.processors.processor import Batch, Processor, Task, Usage
from onnxpress.runtime.sample import IMAGES, Sample
from onnxpress.runtime.tasks.scoring import ACCURACY, SAME_LABEL, class_decisions, ranked_labels, same_label
from onnxpress.runtime.tensors import Array, Tensors

PROMPT = "This is a photo of {}."  # as the Transformers pipeline has it


class ZeroShotProcessor(CandidatesProcessor, ImageProcessor):
    """Feeds images with a prompt per label. If tokenizer.json pads to a fixed length, the model depends on that."""

    features = (Feature.CANDIDATES,)
    calibration_candidates = 4

    def __init__(self, task: Task, files: ModelFiles) -> None:
        super().__init__(task, files)
        self._tokenizer = files.tokenizer()
        self._fixed_length = "Fixed" in (files.json("tokenizer.json").get("padding") or {}).get("strategy", ())

    def sample(self, item: object, call: Call) -> Sample:
        candidates = None if call.labels is None else checked_candidates(call.labels)
        return dataclasses.replace(super().sample(item, call), candidates=candidates)

    def batches(self, samples: Sequence[Sample], size: int = BATCH_SIZE) -> Iterator[Batch]:
        start = 0
        for candidates, neighbours in itertools.groupby(samples, lambda sample: sample.candidates or self.labels):
            group, texts = list(neighbours), self._prompts(candidates)
            for batch in super().batches(group, size):
                yield Batch([start + index for index in batch.indices], {**texts, **batch.feed}, batch.tokens)
            start += len(group)

    def row(self, batch: Batch, outputs: Tensors, row: int) -> Tensors:
        return {name: array[row] for name, array in outputs.items() if name != "text_embeds"}

    def is_truncated(self, sample: Sample) -> bool:
        labels = sample.candidates or self.labels
        return super().is_truncated(sample) or any(
            self._tokenizer.tokenize(PROMPT.format(label), None).overflowing for label in labels
        )

    def trial_feeds(self) -> Mapping[str, Tensors]:
        """Return test inputs with real prompts. Random ids would lack the end token, at which a text encoder pools."""
        labels = built_in_candidates(self.task.kind, "calibration")
        return {
            "1 image, 1 text": self.dummy_feed(1, labels[:1]),
            "1 image, 5 texts": self.dummy_feed(1, labels[1:6]),
            "3 images, 2 texts of which one is the longest": self.dummy_feed(3, (labels[0], " and ".join(labels))),
        }

    def dummy_feed(self, images: int, candidates: tuple[str, ...]) -> Tensors:
        samples = [Sample(image=dummy_image((301, 223), seed), candidates=candidates) for seed in range(images)]
        return next(self.batches(samples)).feed

    def _prompts(self, candidates: Sequence[str]) -> Tensors:
        rows = [self._tokenizer.tokenize(PROMPT.format(label), None) for label in candidates]
        padded = self._tokenizer.pad(rows, self._tokenizer.settings.max_length if self._fixed_length else 1)
        return {name: padded[name] for name in ("input_ids", "attention_mask")}


def _predict(answer: Answer, processor: Processor) -> Prediction:
    return Prediction(labels=ranked_labels(answer, answer.sample.candidates or processor.labels))


def _as_choices(answers: Sequence[Answer]) -> list[Answer]:
    """Treat the answers as single-label. With a sigmoid for each label, nearly every score is below one half."""
    return [dataclasses.replace(answer, independent=False) for answer in answers]


def _same_choice(expected: Sequence[Answer], actual: Sequence[Answer]) -> float:
    return same_label(_as_choices(expected), _as_choices(actual))


def _hits(answers: Sequence[Answer], processor: Processor) -> Array:
    assert isinstance(processor, ZeroShotProcessor)
    processor.refuse_numbered_labels([answer.sample for answer in answers])
    return ACCURACY.tally(_as_choices(answers), processor)


TASK = Task(
    name="zero-shot-image-classification",
    processor=ZeroShotProcessor,
    columns=IMAGES,
    outputs=("logits_per_image", "text_embeds", "image_embeds"),
    read=lambda outputs: outputs["logits_per_image"],
    predict=_predict,
    answer=LABELS,
    # Near ties are common if no label fits.
    metric=Metric("label agreement", _same_choice, 0.95, SAME_LABEL, counts_samples=True),
    scorer=dataclasses.replace(ACCURACY, tally=_hits),
    has_labels=True,
    decisions=lambda processor: class_decisions(processor) | {"template": PROMPT},
    usage=Usage('["photo.jpg"], labels=["a cat", "a dog"]'),
)
