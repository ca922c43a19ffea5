"""Thumbnails of the sample images, embedded in the report."""

from __future__ import annotations

import base64
import io
from pathlib import Path

from PIL.Image import Image

from onnxpress.errors import OnnxpressError
from onnxpress.runtime.media.images import open_image

_THUMBNAIL_PIXELS = 160


def thumbnail(image: Path | Image) -> str | None:
    """Return a JPEG data URL, or None if the image is unreadable, which should not fail a finished build."""
    try:
        picture = open_image(image)
    except OnnxpressError:
        return None
    picture.thumbnail((_THUMBNAIL_PIXELS, _THUMBNAIL_PIXELS))
    picture.info.clear()  # Pillow would copy the file's comment
    content = io.BytesIO()
    picture.save(content, "JPEG", quality=75)
    return f"data:image/jpeg;base64,{base64.b64encode(content.getvalue()).decode()}"
