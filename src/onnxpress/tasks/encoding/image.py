"""Images to pixel values, as preprocessor_config.json describes. `build` checks this against Transformers."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
from PIL import Image

from onnxpress.errors import OnnxpressError
from onnxpress.graph.tensors import Array

_UNCROPPED_FROM = 384  # processors with `crop_pct` squash the image instead from this size on


class ImageEncoder:
    def __init__(self, config: Mapping[str, Any]) -> None:
        self._config = config

    def encode(self, image: Image.Image) -> Array:
        """[channels, height, width]"""
        config = self._config
        if config.get("do_resize", True) and config.get("size"):
            image = self._resized(image)
        if config.get("do_center_crop") and config.get("crop_size"):
            image = _centre(image, *_width_and_height(config["crop_size"]))
        pixels = np.asarray(image, np.float64)
        if config.get("do_rescale", True):
            pixels = pixels * config.get("rescale_factor", 1 / 255) - bool(config.get("rescale_offset"))
        pixels = pixels.astype(np.float32)
        if config.get("do_normalize", "image_mean" in config) and config.get("image_mean") is not None:
            pixels = (pixels - np.float32(config["image_mean"])) / np.float32(config["image_std"])
        if config.get("do_flip_channel_order"):
            pixels = pixels[..., ::-1]
        return pixels.transpose(2, 0, 1)

    def _resized(self, image: Image.Image) -> Image.Image:
        size, method = self._config["size"], Image.Resampling(self._config.get("resample", Image.Resampling.BILINEAR))
        edge = size.get("shortest_edge") if isinstance(size, Mapping) else None
        # Older configs give one number. It is the short edge if a crop follows that a square would not need.
        cropped = self._config.get("do_center_crop") and self._config.get("crop_size") == size
        if isinstance(size, int) and (cropped or self._config.get("crop_pct")):
            edge = size
        if edge is None:
            return image.resize(_width_and_height(size), method)
        share = self._config.get("crop_pct")
        if share and edge >= _UNCROPPED_FROM:
            return image.resize((edge, edge), method)
        short = int(edge / share) if share else edge
        # Only the middle is kept, so cut a long thin strip down before it is blown up to gigabytes.
        if max(image.size) > 64 * min(image.size):
            image = _centre(image, *(min(side, 64 * min(image.size)) for side in image.size))
        long = int(short * max(image.size) / min(image.size))
        image = image.resize((short, long) if image.width <= image.height else (long, short), method)
        return _centre(image, edge, edge) if share else image


def _width_and_height(size: int | Mapping[str, int]) -> tuple[int, int]:
    if isinstance(size, int):
        return size, size
    if not size.get("width") or not size.get("height"):
        raise OnnxpressError(f"The image size {dict(size)} in preprocessor_config.json is of a kind not supported.")
    return size["width"], size["height"]


def _centre(image: Image.Image, width: int, height: int) -> Image.Image:
    left, top = (image.width - width) // 2, (image.height - height) // 2
    return image.crop((left, top, left + width, top + height))
