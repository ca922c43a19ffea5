"""Draw what a model found on a copy of each image."""

from __future__ import annotations

import zlib
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageColor, ImageDraw, ImageFont

from onnxpress.answer_kinds import Line, filled
from onnxpress.disk.replacing import replacing
from onnxpress.errors import OnnxpressError
from onnxpress.results import Prediction
from onnxpress.runtime.media.images import open_image


def draw_answers(inputs: Sequence[str], predictions: Sequence[Prediction], place: Path) -> None:
    """Save an annotated copy of each input: as `place` if that has an image suffix, and else in the folder `place`."""
    if not predictions:
        return
    if (kind := next((kind for kind, _ in filled(predictions[0]) if kind.is_in_image), None)) is None:
        raise OnnxpressError("This model's answers have no place in an image. Leave out --draw.")
    is_file = place.suffix.lower() in (".png", ".jpg", ".jpeg", ".webp")
    copies = [place if is_file else place / f"{Path(name).stem}.{kind.field}.png" for name in inputs]
    if len(set(copies)) < len(copies):
        raise OnnxpressError(
            "--draw would write two images to one file. Give it a folder, and images with different names."
        )
    if any(copy.exists() and copy.samefile(name) for copy in copies for name in inputs):
        raise OnnxpressError("--draw would write over an input. Choose another name.")
    for name, prediction, copy in zip(inputs, predictions, copies, strict=True):
        with replacing(copy) as unfinished:
            _with_regions(open_image(name), list(kind.lines(kind.of(prediction)))).save(unfinished)


def _with_regions(image: Image.Image, lines: Sequence[Line]) -> Image.Image:
    canvas, unit = ImageDraw.Draw(image), max(round(max(image.size) / 400), 1)
    font = ImageFont.load_default(12 * unit)
    for line in reversed(lines):  # so that the highest score is drawn on top
        assert line.region is not None
        colour = ImageColor.getrgb(f"hsl({zlib.crc32(line.text.encode()) % 360}, 90%, 65%)")
        canvas.rectangle(line.region, outline=colour, width=2 * unit)
        corner, words = (max(line.region[0], 0) + unit, max(line.region[1], 0)), f"{line.text} {line.score:.2f}"
        canvas.rectangle(canvas.textbbox(corner, words, font), fill=colour)
        canvas.text(corner, words, "black", font)
    return image
