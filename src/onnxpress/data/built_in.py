"""The samples that come with onnxpress, for checking and calibrating when the user gives none."""

from __future__ import annotations

import itertools
import tomllib
from collections.abc import Sequence
from pathlib import Path

from PIL import Image, ImageEnhance, ImageOps

from onnxpress.errors import OnnxpressError
from onnxpress.runtime.media.images import open_image
from onnxpress.runtime.sample import Kind, Sample, SampleSet

_PACKAGED = Path(__file__).parent / "packaged"
_OBJECTS = ("cat", "coffee", "astronaut", "rocket", "photographer")
_OTHERS = ("galaxies", "bricks", "retina", "grass", "clock")
# Left, top, right and bottom, as fractions of the photograph's size.
_CROPS = (
    (0.0, 0.0, 1.0, 1.0),
    (0.2, 0.15, 0.8, 0.85),
    (0.0, 0.0, 0.7, 0.7),
    (0.3, 0.3, 1.0, 1.0),
    (0.35, 0.0, 0.95, 0.9),
)
_IMAGE_COUNT = 32

_DARKER = "darker"
# Contrast and brightness factors. Half are dark, where a picture spans the fewest quantization levels.
_LIGHTS = ((1.0, 0.15), (0.3, 1.0), (1.0, 0.08), (1.0, 2.0), (1.0, 0.25), (0.35, 1.7), (0.5, 0.3), (1.8, 1.0))


def built_in_samples(kind: Kind) -> SampleSet:
    """Return the built-in samples of `kind`, in a fixed order in which any slice is varied."""
    if kind is Kind.FEED:
        raise OnnxpressError("There are no built-in samples of a graph's own inputs. Pass an .npz file with --data.")
    samples = {Kind.TEXT: _texts, Kind.PAIR: _pairs, Kind.IMAGE: _images, Kind.AUDIO: _recordings}[kind]()
    return SampleSet.numbered(samples, "built-in")


def _lists(file_name: str) -> dict[str, list[str]]:
    return tomllib.loads((_PACKAGED / file_name).read_text(encoding="utf-8"))


def _texts() -> list[Sample]:
    """Return the built-in texts with their genres interleaved evenly."""
    genres = list(_lists("texts.toml").values())
    placed = [
        ((index + number / len(genres)) / len(texts), text)
        for number, texts in enumerate(genres)
        for index, text in enumerate(texts)
    ]
    return [Sample(text=text) for _, text in sorted(placed, key=lambda entry: entry[0])]


def _pairs() -> list[Sample]:
    """Return question and passage pairs grouped by question, so that even a short slice has something to rank."""
    return [
        Sample(text=question, text_pair=passages[(number + index) % len(passages)])
        for number, (question, passages) in enumerate(_lists("pairs.toml").items())
        for index in range(len(passages))  # rotated, so that every second or fourth pair is varied too
    ]


def _recordings() -> list[Sample]:
    return [Sample(audio=path) for path in sorted((_PACKAGED / "speech").glob("*.flac"))]


def _images() -> list[Sample]:
    photos = {name: open_image(_PACKAGED / "photos" / f"{name}.jpg") for name in _OBJECTS + _OTHERS}
    mixed = [name for names in zip(_OBJECTS, _OTHERS, strict=True) for name in names]
    # Photographs of objects are closer to real inputs than textures are, so they get more crops.
    views = [(name, turn) for turn in range(len(_CROPS)) for name in (mixed if turn < 2 else _OBJECTS)]
    return [Sample(image=_view(photos[name], turn)) for name, turn in views[:_IMAGE_COUNT]]


def _view(photo: Image.Image, turn: int) -> Image.Image:
    left, top, right, bottom = _CROPS[turn]
    view = photo.crop((left * photo.width, top * photo.height, right * photo.width, bottom * photo.height))
    return ImageOps.mirror(view) if turn % 2 else view


def is_darkened(sample: Sample) -> bool:
    return (sample.id or "").endswith(_DARKER)


def in_varied_light(photos: Sequence[Sample]) -> list[Sample]:
    """Add a copy of each photograph in other light, since static quantization ranges fit only the light they saw.

    Samples alternate between the tuning and test splits. A copy comes two places after its original, so that both land
    in the same split and each split gets every light.
    """
    varied: list[Sample] = []
    for start, light in zip(range(0, len(photos), 2), itertools.cycle(_LIGHTS)):
        two = photos[start : start + 2]
        varied += [*two, *(_relit(photo, *light) for photo in two)]
    return varied


def _relit(photo: Sample, contrast: float, brightness: float) -> Sample:
    image = ImageEnhance.Contrast(open_image(photo.image or "")).enhance(contrast)
    name = f"{photo.id}, {_DARKER if brightness < 1 else 'in other light'}"
    return Sample(image=ImageEnhance.Brightness(image).enhance(brightness), id=name)
