"""Export a timm image classifier or embedder, loaded through Transformers, with timm's own preprocessing."""

from __future__ import annotations

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from PIL import Image

from onnxpress.call import Call
from onnxpress.errors import OnnxpressError, quiet
from onnxpress.export.checkpoints.assembly import Parts
from onnxpress.export.checkpoints.heads import Named
from onnxpress.export.checkpoints.loading import Loaded, load_model
from onnxpress.export.checkpoints.quirks import needing_timm
from onnxpress.export.folder import class_names
from onnxpress.export.hub import Checkpoint
from onnxpress.export.image_settings import ImageSettings
from onnxpress.export.libraries.raw_inputs import library_image
from onnxpress.export.source import Library
from onnxpress.results import Label, Prediction
from onnxpress.runtime.processors.image import ROUND_CROP
from onnxpress.runtime.processors.processor import Processor, Task
from onnxpress.runtime.sample import Sample
from onnxpress.runtime.tasks import classification
from onnxpress.runtime.tasks.scoring import TOP_LABELS
from onnxpress.runtime.tensors import Runner


def parts(checkpoint: Checkpoint, task: Task) -> Parts:
    options, classifies = checkpoint.options, task is classification.IMAGE
    if options.pooling not in (None, "pooler"):
        raise OnnxpressError("A timm model does its own pooling. Leave out --pooling.")
    with needing_timm(options.model):
        import timm
    files = _settings(timm.data.resolve_data_config(pretrained_cfg=checkpoint.config["pretrained_cfg"])).files()
    # timm saves the number of classes among its arguments, and Transformers would pass it a second time.
    arguments = {
        key: value for key, value in (checkpoint.config.get("model_args") or {}).items() if key != "num_classes"
    }
    loaded = load_model(checkpoint, task, model_args=arguments)
    config = {"model_type": loaded.model.config.model_type}
    labels = class_names(options, task, {"id2label": loaded.model.config.id2label})
    network = loaded.network(Named(loaded.model, ["logits" if classifies else "pooler_output"]), files.inputs)
    return Parts(loaded, network, files, functools.partial(_library, checkpoint), labels, config)


def _settings(data: Mapping[str, Any]) -> ImageSettings:
    """Express timm's evaluation transform as settings of BitImageProcessor, which every loader has."""
    channels, height, width = data["input_size"]
    squashes, (high, wide) = data["crop_mode"] == "squash", (math.floor(x / data["crop_pct"]) for x in (height, width))
    if channels != 3 or not (squashes or (data["crop_mode"] == "center" and high == wide)):
        raise OnnxpressError(
            f"The model's pretrained_cfg has the crop_mode {data['crop_mode']} at {data['input_size']}. "
            "Only RGB images are supported, squashed or with a square crop from the centre."
        )
    config = {
        "image_processor_type": "BitImageProcessor",
        **dict.fromkeys(("do_resize", "do_center_crop", "do_rescale", "do_normalize", ROUND_CROP), True),
        "size": {"height": high, "width": wide} if squashes else {"shortest_edge": high},
        "resample": int(Image.Resampling[data["interpolation"].upper()]),
        "crop_size": {"height": height, "width": width},
        "rescale_factor": 1 / 255,
        "image_mean": data["mean"],
        "image_std": data["std"],
    }
    return ImageSettings(config)


def _library(checkpoint: Checkpoint, loaded: Loaded, processor: Processor) -> Library:
    import timm

    classifies = processor.task is classification.IMAGE
    with quiet():
        model = timm.create_model(
            f"local-dir:{checkpoint.folder}", pretrained=True, **({} if classifies else {"num_classes": 0})
        )
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))

    def predicted(sample: Sample) -> Prediction:
        with torch.no_grad():
            values = model.eval()(transform(library_image(sample))[None])[0]
        if not classifies:
            return Prediction(vector=tuple(values.tolist()))
        best = (values.softmax(0) if len(values) > 1 else values.sigmoid()).topk(min(TOP_LABELS, len(values)))
        return Prediction(labels=tuple(map(Label, (processor.labels[at] for at in best.indices), best.values.tolist())))

    def answer(samples: Sequence[Sample], call: Call, original: Runner) -> list[Prediction]:
        return list(map(predicted, samples))

    return Library("timm's own model and transform", answer)
