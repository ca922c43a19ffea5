"""Photographs as they come out in poor light. Fixed ranges and rounded kernels suit only the light that they saw."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

from PIL import ImageEnhance

from onnxpress.runtime.media.images import open_image
from onnxpress.runtime.sample import Sample

_DARKER = "darker"
# Factors of contrast and of brightness. Half are dark, where a picture's detail spans the fewest codes.
_LIGHTS = ((1.0, 0.15), (0.3, 1.0), (1.0, 0.08), (1.0, 2.0), (1.0, 0.25), (0.35, 1.7), (0.5, 0.3), (1.8, 1.0))


def is_darkened(sample: Sample) -> bool:
    return (sample.id or "").endswith(_DARKER)


def in_varied_light(photos: Sequence[Sample]) -> list[Sample]:
    """Each photograph, and two places later a copy in other light.

    Samples tune and judge by turns, so a copy stays on its original's side, and each side gets every light.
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
