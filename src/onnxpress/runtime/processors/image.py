"""Preprocess images as preprocessor_config.json describes. `build` checks the result against Transformers."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from onnxpress.call import BATCH_SIZE, Call
from onnxpress.errors import OnnxpressError
from onnxpress.runtime.media.images import has_further_pages, open_image
from onnxpress.runtime.processors.model_files import ModelFiles
from onnxpress.runtime.processors.processor import Batch, Processor, Task
from onnxpress.runtime.sample import Sample
from onnxpress.runtime.tensors import Array

ROUND_CROP = "round_crop"  # our own key: a crop's corner is rounded as torchvision does it, and not downwards
_MAX_IMAGES = 8  # in one batch
_UNCROPPED_FROM = 384  # processors with `crop_pct` and no crop size squash the image instead from this size on
# Settings that mean the same to every processor, or that change no pixel.
PLAIN_SETTINGS = frozenset(
    {"do_resize", "size", "resample", "do_center_crop", "crop_size", "do_rescale", "rescale_factor", "do_normalize"}
    | {"image_mean", "image_std", "do_convert_rgb", "default_to_square", "data_format"}
    | {"image_processor_type", "feature_extractor_type", "processor_class"}
)


class ImageProcessor(Processor):
    def __init__(self, task: Task, files: ModelFiles) -> None:
        super().__init__(task, files)
        self.transform = ImageTransform(files.json("preprocessor_config.json"))

    def sample(self, item: object, call: Call) -> Sample:
        if not isinstance(item, str | os.PathLike | Image.Image | bytes):
            raise self._refusal(item, "images or their paths")
        return Sample(image=item if isinstance(item, Image.Image | bytes) else Path(item))

    def is_truncated(self, sample: Sample) -> bool:
        return has_further_pages(sample.image or "")

    def batches(self, samples: Sequence[Sample], size: int = BATCH_SIZE) -> Iterator[Batch]:
        for start in range(0, len(samples), size := min(size, _MAX_IMAGES)):
            indices = range(start, min(start + size, len(samples)))
            pixels = [self.transform.encode(open_image(samples[index].image or "")) for index in indices]
            yield Batch(indices, {"pixel_values": np.stack(pixels)}, [None] * len(indices))


class ImageTransform:
    def __init__(self, config: Mapping[str, Any]) -> None:
        self._config = config

    def encode(self, image: Image.Image) -> Array:
        """Resize, crop and normalize an RGB image into an array of [channels, height, width]."""
        config = self._config
        if config.get("do_thumbnail"):
            image = self._letterboxed(image)
        elif config.get("do_resize", True) and config.get("size"):
            image = self._resized(image)
        if config.get("do_center_crop") and config.get("crop_size"):
            image = _centre(image, *_width_and_height(config["crop_size"]), bool(config.get(ROUND_CROP)))
        levels, channels = np.asarray(image), range(3)[:: -1 if config.get("do_flip_channel_order") else 1]
        return np.stack([self._values[channel].take(levels[..., channel]) for channel in channels])

    @functools.cached_property
    def _values(self) -> Array:
        """A [3, 256] table of each channel's normalized values. A lookup is faster than the arithmetic."""
        config, pixels = self._config, np.arange(256.0)[:, None].repeat(3, axis=1)
        if config.get("do_rescale", True):
            pixels = pixels * config.get("rescale_factor", 1 / 255) - bool(config.get("rescale_offset"))
        values = pixels.astype(np.float32)
        if config.get("do_normalize", "image_mean" in config) and config.get("image_mean") is not None:
            values = (values - np.float32(config["image_mean"])) / np.float32(config["image_std"])
        if config.get("include_top") and config.get("image_std") is not None:  # Keras divided twice
            values = values / np.float32(config["image_std"])
        return np.ascontiguousarray(values.T)

    @property
    def _method(self) -> Image.Resampling:
        return Image.Resampling(self._config.get("resample", Image.Resampling.BILINEAR))

    def _letterboxed(self, image: Image.Image) -> Image.Image:
        """Scale the image to fit the configured size, and centre it on a black background."""
        width, height = _width_and_height(self._config.get("size") or {})
        if self._config.get("do_align_long_axis") and (width - height) * (image.width - image.height) < 0:
            image = image.transpose(Image.Transpose.ROTATE_270)
        image = self._with_short_edge(image, min(width, height))
        fitted = min(image.width, width), min(image.height, height)
        if image.height > image.width:
            fitted = max(1, image.width * fitted[1] // image.height), fitted[1]
        elif image.width > image.height:
            fitted = fitted[0], max(1, image.height * fitted[0] // image.width)
        page = Image.new(image.mode, (width, height))
        page.paste(image.resize(fitted, self._method), ((width - fitted[0]) // 2, (height - fitted[1]) // 2))
        return page

    def _resized(self, image: Image.Image) -> Image.Image:
        size, method = self._config["size"], self._method
        edge = size.get("shortest_edge") if isinstance(size, Mapping) else None
        # Older configs give one number. It is the short edge if a crop follows that a square would not need.
        cropped = self._config.get("do_center_crop") and self._config.get("crop_size") == size
        if isinstance(size, int) and (cropped or self._config.get("crop_pct")):
            edge = size
        if edge is None:
            return image.resize(_width_and_height(size), method)
        share = self._config.get("crop_pct")
        crops_later = self._config.get("do_center_crop") and self._config.get("crop_size")
        if share and edge >= _UNCROPPED_FROM and not crops_later:
            return image.resize((edge, edge), method)
        image = self._with_short_edge(image, int(edge / share) if share else edge)
        return _centre(image, edge, edge) if share and not crops_later else image

    def _with_short_edge(self, image: Image.Image, short: int) -> Image.Image:
        # Cut a long thin strip down before it is blown up to gigabytes.
        if max(image.size) > 64 * min(image.size):
            image = _centre(image, min(image.width, 64 * image.height), min(image.height, 64 * image.width))
        long = int(short * max(image.size) / min(image.size))
        return image.resize((short, long) if image.width <= image.height else (long, short), self._method)


def dummy_image(size: tuple[int, int], seed: int = 0) -> Image.Image:
    """Return a test image of smooth blobs, on which resizing methods agree about as well as on a photograph."""
    blobs = np.random.default_rng(seed).integers(0, 256, (12, 12, 3), np.uint8)
    return Image.fromarray(blobs).resize(size, Image.Resampling.BICUBIC)


def _width_and_height(size: int | Mapping[str, int]) -> tuple[int, int]:
    if isinstance(size, int):
        return size, size
    if not size.get("width") or not size.get("height"):
        raise OnnxpressError(f"The image size {dict(size)} in preprocessor_config.json is of a kind not supported.")
    return size["width"], size["height"]


def _centre(image: Image.Image, width: int, height: int, rounded: bool = False) -> Image.Image:
    left, top = (round(spare / 2) if rounded else spare // 2 for spare in (image.width - width, image.height - height))
    return image.crop((left, top, left + width, top + height))
