"""Any image that Pillow reads, as the RGB picture that a viewer would show."""

from __future__ import annotations

import io
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from onnxpress.errors import OnnxpressError, first_line

MAX_PIXELS = 89_000_000  # just under where Pillow starts to suspect a decompression bomb
_SUFFIXES = (".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif", ".tif", ".tiff", ".ppm", ".pgm")


def open_image(image: Path | str | Image.Image) -> Image.Image:
    """A new RGB image, upright, with white behind its transparent parts."""
    return _open(image, "given in Python" if isinstance(image, Image.Image) else str(image))


def decode_image(content: bytes, name: str) -> Image.Image:
    """Like `open_image`, for an image file that is stored inside a data file."""
    return _open(io.BytesIO(content), name)


def has_image_suffix(path: Path) -> bool:
    return path.suffix.lower() in _SUFFIXES


def _open(image: Path | str | io.BytesIO | Image.Image, name: str) -> Image.Image:
    try:
        if isinstance(image, Image.Image):
            return _as_shown(image)
        with Image.open(image) as opened:
            return _as_shown(opened)
    except (FileNotFoundError, NotADirectoryError):
        raise OnnxpressError(f"The image {name} does not exist. Check its path.") from None
    except (UnidentifiedImageError, IsADirectoryError):
        raise OnnxpressError(f"The image {name} is in no format that can be read. Save it as JPEG or PNG.") from None
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise OnnxpressError(f"The image {name} has more than {MAX_PIXELS:,} pixels. Scale it down.") from None
    except Exception as error:  # Pillow's decoders raise many types for a damaged file.
        raise OnnxpressError(
            f"The image {name} is damaged or cannot be read ({first_line(error)}). Replace it or leave it out."
        ) from error


def _as_shown(image: Image.Image) -> Image.Image:
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith(("I", "F")):
        image = _eight_bit(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _eight_bit(image: Image.Image) -> Image.Image:
    """Pillow's own conversion clips at 255, which turns a 16-bit picture white."""
    pixels = np.nan_to_num(np.asarray(image, dtype=np.float32), posinf=0, neginf=0)
    brightest = float(pixels.max(initial=0))
    if image.mode.startswith("I;16"):
        white = 65535.0
    else:  # These modes do not say what their range is.
        ranges = (1.0, 255.0, 65535.0) if image.mode == "F" else (255.0, 65535.0)
        white = next((top for top in ranges if brightest <= top), brightest)
    return Image.fromarray(np.rint(np.clip(pixels / white, 0, 1) * 255).astype(np.uint8))
