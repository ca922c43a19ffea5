"""Export an object detector. How it resizes images and scores boxes is found by trying Transformers' own processor."""

from __future__ import annotations

import dataclasses
import functools
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers

from onnxpress.call import Call
from onnxpress.errors import OnnxpressError
from onnxpress.export.checkpoints.assembly import Parts
from onnxpress.export.checkpoints.heads import Named
from onnxpress.export.checkpoints.loading import Loaded, load_model
from onnxpress.export.folder import ProcessorFiles, class_names
from onnxpress.export.hub import Checkpoint
from onnxpress.export.image_settings import ImageSettings, processed, reproduces
from onnxpress.export.libraries.raw_inputs import library_image
from onnxpress.export.preprocessors import load_processor
from onnxpress.export.source import Library
from onnxpress.graph.ports import BATCH, InputSpec
from onnxpress.results import Box, Prediction
from onnxpress.runtime.processors.image import dummy_image
from onnxpress.runtime.processors.model_files import AnswerSettings
from onnxpress.runtime.processors.processor import Processor, Task
from onnxpress.runtime.sample import Sample
from onnxpress.runtime.tasks.object_detection import SIDE_MULTIPLE, WholeImageTransform
from onnxpress.runtime.tensors import Runner, Tensors

_PROBES = ((401, 97), (190, 333), (301, 223))  # the first is traced, and is small once it is resized
_SIDE_MULTIPLES = (1, 16)  # YOLOS hard-codes 16
_COMPARED_BOXES = 10


def parts(checkpoint: Checkpoint, task: Task) -> Parts:
    labels = class_names(checkpoint.options, task, checkpoint.config)
    loaded = load_model(checkpoint, task)
    # With Pillow, as the bundle does. torchvision rounds pixels differently.
    images = load_processor(checkpoint, transformers.AutoImageProcessor, "image processor", backend="pil")
    settings = _settings(images, checkpoint.options.model)
    traced, other, _ = (WholeImageTransform(settings.config).encode(dummy_image(size)) for size in _PROBES)
    sides = traced.shape[1:] if traced.shape == other.shape else ("height", "width")
    inputs = [InputSpec("pixel_values", np.dtype(np.float32), (BATCH, 3, *sides))]
    example = np.stack([traced] * 2)
    network = loaded.network(Named(loaded.model, task.outputs), inputs, {"pixel_values": example})
    answers = _scoring(images, network.run({"pixel_values": example[:1]}), len(labels))
    return Parts(loaded, network, ProcessorFiles(settings.save, answers=answers), functools.partial(_library, images))


def _settings(images: Any, name: str) -> ImageSettings:
    stated, probes = json.loads(images.to_json_string()), [dummy_image(size) for size in _PROBES]
    theirs = [processed(images, probe, name) for probe in probes]
    for multiple in _SIDE_MULTIPLES:
        config = {**stated, SIDE_MULTIPLE: multiple}
        if reproduces(WholeImageTransform(config), probes, theirs):
            return ImageSettings(config)
    raise OnnxpressError(
        f"{name} prepares images with {type(images).__name__}, which does more than resize and normalise. If "
        "preprocessor_config.json pads them to a fixed size, remove pad_size from a copy of the model's folder."
    )


def _scoring(images: Any, outputs: Tensors, classes: int) -> AnswerSettings:
    results = transformers.utils.ModelOutput({name: torch.from_numpy(array) for name, array in outputs.items()})
    (every_box,) = images.post_process_object_detection(results, threshold=-1)
    has_no_object = outputs["logits"].shape[-1] > classes
    return AnswerSettings("softmax" if has_no_object else "sigmoid", most_active=len(every_box["scores"]) or None)


def _library(images: Any, loaded: Loaded, processor: Processor) -> Library:
    """Compare with Transformers' processor and model directly, since its pipeline cuts corners to whole pixels."""

    def detected(sample: Sample, threshold: float) -> Prediction:
        image = library_image(sample)
        with torch.no_grad(), loaded.reading():
            results = loaded.model(**images(image, return_tensors="pt"))
        (found,) = images.post_process_object_detection(results, threshold, [image.size[::-1]])
        rows = zip(*(found[key].tolist() for key in ("labels", "scores", "boxes")), strict=True)
        boxes = [Box(processor.labels[label], score, *corners) for label, score, corners in rows]
        return Prediction(boxes=tuple(sorted(boxes, key=lambda box: -box.score)))

    def answer(samples: Sequence[Sample], call: Call, original: Runner) -> list[Prediction]:
        return [detected(sample, 0.5 if call.threshold is None else call.threshold) for sample in samples]

    def best(sample: Sample, prediction: Prediction) -> Prediction:
        """Keep the best boxes, with corners scaled to 0..1 so that they weigh no more than the scores."""
        side = max(library_image(sample).size)
        boxes = map(dataclasses.astuple, (prediction.boxes or ())[:_COMPARED_BOXES])
        return Prediction(boxes=tuple(Box(label, score, *(x / side for x in xs)) for label, score, *xs in boxes))

    name = "Transformers' image processor and model"
    return Library(name, answer, comparable=best, further_calls={"every box": Call(threshold=0)})
