"""A detector's boxes, drawn on a copy of each image."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageColor, ImageDraw, ImageFont

from onnxpress.disk.replacing import replacing
from onnxpress.errors import OnnxpressError
from onnxpress.results import Box, Prediction
from onnxpress.runtime.media.images import open_image


def draw_boxes(inputs: Sequence[str], predictions: Sequence[Prediction], place: Path) -> None:
    """`place` is the copy of a single image, or else a folder."""
    if any(prediction.boxes is None for prediction in predictions):
        raise OnnxpressError("This model finds no boxes. Leave out --draw.")
    is_file = place.suffix.lower() in (".png", ".jpg", ".jpeg", ".webp")
    copies = [place if is_file else place / f"{Path(name).stem}.boxes.png" for name in inputs]
    if len(set(copies)) < len(copies):
        raise OnnxpressError(
            "--draw would write two images to one file. Give it a folder, and images with different names."
        )
    if any(copy.exists() and copy.samefile(name) for copy in copies for name in inputs):
        raise OnnxpressError("--draw would write over an input. Choose another name.")
    for name, prediction, copy in zip(inputs, predictions, copies, strict=True):
        with replacing(copy) as unfinished:
            _with_boxes(open_image(name), prediction.boxes or ()).save(unfinished)


def _with_boxes(image: Image.Image, boxes: Sequence[Box]) -> Image.Image:
    canvas, unit = ImageDraw.Draw(image), max(round(max(image.size) / 400), 1)
    font = ImageFont.load_default(12 * unit)
    for box in reversed(boxes):  # the likeliest ends on top
        colour = ImageColor.getrgb(f"hsl({zlib.crc32(box.label.encode()) % 360}, 90%, 65%)")
        canvas.rectangle((box.xmin, box.ymin, box.xmax, box.ymax), outline=colour, width=2 * unit)
        corner, words = (max(box.xmin, 0) + unit, max(box.ymin, 0)), f"{box.label} {box.score:.2f}"
        canvas.rectangle(canvas.textbbox(corner, words, font), fill=colour)
        canvas.text(corner, words, "black", font)
    return image
