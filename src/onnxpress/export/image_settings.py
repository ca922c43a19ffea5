"""Find the settings with which our `ImageTransform` matches a Transformers image processor, by running both."""

from __future__ import annotations

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import transformers
from PIL import Image
from transformers.models.auto.image_processing_auto import IMAGE_PROCESSOR_MAPPING_NAMES

from onnxpress.errors import OnnxpressError, first_line, quiet
from onnxpress.export.folder import ProcessorFiles
from onnxpress.graph.ports import BATCH, InputSpec
from onnxpress.json_files import read_json, write_json
from onnxpress.runtime.processors.image import PLAIN_SETTINGS, ImageTransform, dummy_image
from onnxpress.runtime.tensors import Array

_SAME_PIXELS = 0.02  # resizing in torchvision and in Pillow differs by less
_PROBES = ((301, 223), (190, 333))
_USUAL_SIDE = 224
_USUAL_CROP = 0.875  # ImageNet's customary 224 of 256, which some processors hard-code
_COLOUR_SETTINGS = ("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std", "resample")
_WAY_OUT = "Export it with another tool and give onnxpress the .onnx file."


@dataclass(frozen=True)
class ImageSettings:
    config: Mapping[str, Any]
    notes: tuple[str, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return ImageTransform(self.config).encode(dummy_image(_PROBES[0])).shape

    def save(self, folder: Path) -> None:
        write_json(folder / "preprocessor_config.json", self.config)

    def files(self) -> ProcessorFiles:
        pixels = InputSpec("pixel_values", np.dtype(np.float32), (BATCH, *self.shape))
        return ProcessorFiles(self.save, inputs=(pixels,), notes=self.notes)


def matching_settings(processor: Any, name: str, model_size: object) -> ImageSettings:
    """Find settings that reproduce `processor`. `model_size` is the `image_size` in the model's config, if any."""
    config, kind = json.loads(processor.to_json_string()), type(processor).__name__
    images = [dummy_image(size) for size in _PROBES]
    theirs = [processed(processor, image, name) for image in images]
    if any(pixels.ndim != 3 for pixels in theirs):
        raise OnnxpressError(
            f"{name} prepares images with {kind}, which gives patches or frames and not one picture. {_WAY_OUT}"
        )
    if theirs[0].shape == theirs[1].shape:
        for candidate in _readings(config):
            if reproduces(ImageTransform(candidate), images, theirs):
                return ImageSettings(candidate)
    else:  # the processor keeps aspect ratios, but a batch needs one size, so compare on a square image
        side = model_size if isinstance(model_size, int) and not config.get("size") else _USUAL_SIDE
        side = processed(processor, dummy_image((side, side)), name).shape[-1]
        square = _squared(config, side)
        # Some processors pad on the right and below even where there is no need.
        image = dummy_image((side, side))
        if _is_close(ImageTransform(square), image, processed(processor, image, name)[:, :side, :side]):
            note = f"{kind} keeps each image's shape. The bundle takes the middle square, at {side} x {side}."
            return ImageSettings(square, (note,))
    raise OnnxpressError(
        f"{name} prepares images with {kind}, which does more than resize, crop, pad and normalise. {_WAY_OUT}"
    )


def needs_torchvision(folder: Path) -> bool:
    """Whether Transformers has this folder's image processor only in a form that cannot be loaded here."""
    path = folder / "preprocessor_config.json"
    if transformers.utils.is_torchvision_available() or not path.is_file():
        return False
    kind = str(read_json(path).get("image_processor_type")).removesuffix("Fast")
    forms = [classes for classes in IMAGE_PROCESSOR_MAPPING_NAMES.values() if classes.get("torchvision") == kind]
    return bool(forms) and not any(classes.get("pil") for classes in forms)


def unchecked_settings(config: Mapping[str, Any], name: str) -> ImageSettings:
    """Use the config of a processor that needs torchvision without checking it, if all its settings are plain."""
    kind = config.get("image_processor_type", "its image processor")
    unknown = sorted(key for key, value in config.items() if value and key not in PLAIN_SETTINGS)
    if unknown or len({ImageTransform(config).encode(dummy_image(size)).shape for size in _PROBES}) > 1:
        what = ", ".join(unknown) or "size"
        raise OnnxpressError(f"{name} needs torchvision, since only {kind} can read its {what}. Install it.")
    note = f"Images are prepared as preprocessor_config.json says. Install torchvision to check that against {kind}."
    return ImageSettings(config, (note,))


def _readings(config: Mapping[str, Any]) -> Iterator[Mapping[str, Any]]:
    yield config
    yield {**config, "crop_pct": _USUAL_CROP}
    yield {**config, "do_normalize": False}  # some configs have a mean that is never used


def _squared(config: Mapping[str, Any], side: int) -> dict[str, Any]:
    """Return settings for a centre crop to `side`, named as BitImageProcessor, which every loader has."""
    return {
        "image_processor_type": "BitImageProcessor",
        "do_normalize": False,
        **{key: config[key] for key in _COLOUR_SETTINGS if config.get(key) is not None},
        "do_resize": True,
        "size": {"shortest_edge": side},
        "do_center_crop": True,
        "crop_size": {"height": side, "width": side},
    }


def processed(processor: Any, image: Image.Image, name: str) -> Array:
    try:
        with quiet():
            return np.asarray(processor(image, return_tensors="np")["pixel_values"][0])
    except Exception as error:  # settings that do not suit each other can fail anywhere
        raise OnnxpressError(
            f"The image processor of {name} gives no pixel_values ({first_line(error)}). Check its settings."
        ) from error


def reproduces(transform: ImageTransform, images: Sequence[Image.Image], theirs: Sequence[Array]) -> bool:
    return all(_is_close(transform, image, pixels) for image, pixels in zip(images, theirs, strict=True))


def _is_close(transform: ImageTransform, image: Image.Image, theirs: Array) -> bool:
    try:
        ours = transform.encode(image)
    except OnnxpressError:
        return False
    return ours.shape == theirs.shape and bool(np.abs(theirs - ours).mean() <= _SAME_PIXELS * theirs.std())
