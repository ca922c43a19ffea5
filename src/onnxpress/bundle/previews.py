"""Small stand-ins for what is too big to put in the report: images and arrays."""

from __future__ import annotations

import base64
import io
import itertools
from collections.abc import Iterator, Sequence
from pathlib import Path

from PIL.Image import Image

from onnxpress.errors import OnnxpressError
from onnxpress.runtime.media.images import open_image

_THUMBNAIL_PIXELS, _NUMBERS_SHOWN = 160, 5


def thumbnail(image: Path | Image) -> str | None:
    """A data URL, or None if the image can no longer be read: that is no reason to lose a finished build."""
    try:
        picture = open_image(image)
    except OnnxpressError:
        return None
    picture.thumbnail((_THUMBNAIL_PIXELS, _THUMBNAIL_PIXELS))
    picture.info.clear()  # Pillow would copy the file's comment
    content = io.BytesIO()
    picture.save(content, "JPEG", quality=75)
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"


def first_numbers(values: Sequence[object]) -> str:
    first = list(itertools.islice(_flattened(values), _NUMBERS_SHOWN + 1))
    shown = [f"{value:.4g}" if isinstance(value, float) else str(value) for value in first[:_NUMBERS_SHOWN]]
    return f"[{', '.join(shown)}{', …' if len(first) > _NUMBERS_SHOWN else ''}]"


def _flattened(values: Sequence[object]) -> Iterator[object]:
    for value in values:
        yield from _flattened(value) if isinstance(value, list) else [value]
