"""Load any image that Pillow reads as the RGB picture that a viewer would show."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from onnxpress.errors import OnnxpressError, first_line

MAX_PIXELS = 89_000_000  # just under where Pillow starts to suspect a decompression bomb
_STRIPS = 16
_SUFFIXES = (
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".bmp", ".gif"),
    *(".tif", ".tiff", ".ppm", ".pgm", ".pbm", ".jp2", ".tga"),
)
# Plain Pillow cannot read these. They count as images, so that each one in a folder gets an error with advice.
_RAW_PHOTOS = (".dng", ".cr2", ".cr3", ".nef", ".arw", ".orf", ".raf", ".rw2")
_NEED_CONVERTING = (".heic", ".heif", ".hif", ".jxl", ".pdf", *_RAW_PHOTOS)
ImageSource = Path | str | bytes | Image.Image  # bytes are a file's content


def open_image(source: ImageSource) -> Image.Image:
    """Return a new RGB image of the first page or frame, with EXIF rotation applied and transparency made white."""
    with _opened(source) as image:
        # A large image takes hundreds of megabytes, so only the caller's own is copied without need.
        image = image.copy() if image is source else image
        ImageOps.exif_transpose(image, in_place=True)
        if image.mode.startswith(("I", "F")):
            image = _eight_bit(image)
        if not image.has_transparency_data:
            return image if image.mode == "RGB" else image.convert("RGB")
        image = image if image.mode == "RGBA" else image.convert("RGBA")
        white = Image.new("RGB", image.size, "white")
        white.paste(image, mask=image)
        return white


def pixel_count(source: ImageSource) -> int:
    """Return an image's pixel count from its header, without decoding it."""
    with _opened(source) as image:
        return image.width * image.height


def has_further_pages(source: ImageSource) -> bool:
    """Whether an image file has several pages or frames. A camera's MPO file counts as one photograph."""
    with _opened(source) as image:
        return bool(getattr(image, "is_animated", False)) and image.format != "MPO" and image is not source


def has_image_suffix(path: Path) -> bool:
    return path.suffix.lower() in (*_SUFFIXES, *_NEED_CONVERTING)


def needs_converting(path: Path) -> bool:
    """Whether the file is in a format such as HEIC, for which no Pillow plug-in is registered."""
    return (
        path.suffix.lower() in _NEED_CONVERTING
        and Image.registered_extensions().get(path.suffix.lower()) not in Image.OPEN
    )


@contextlib.contextmanager
def _opened(source: ImageSource) -> Iterator[Image.Image]:
    given = "given as bytes" if isinstance(source, bytes) else "given in Python"
    name = source if isinstance(source, Path | str) else given
    try:
        with contextlib.ExitStack() as stack:
            if isinstance(source, Image.Image):
                image = source
            else:  # closing the file, and not the image, leaves its pixels to the caller
                file = io.BytesIO(source) if isinstance(source, bytes) else stack.enter_context(Path(source).open("rb"))
                image = Image.open(file)
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            yield image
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


def _eight_bit(image: Image.Image) -> Image.Image:
    """Rescale an integer or float image to 8 bits. Pillow's conversion clips at 255, turning a 16-bit image white."""
    pixels = np.array(image, dtype=np.float32)
    for rows in np.array_split(pixels, _STRIPS):  # in strips, since each call makes masks as large as its input
        np.nan_to_num(rows, copy=False, posinf=0, neginf=0)
    brightest = float(pixels.max(initial=0))
    if image.mode.startswith("I;16"):
        white = 65535.0
    else:  # These modes do not say what their range is.
        ranges = (1.0, 255.0, 65535.0) if image.mode == "F" else (255.0, 65535.0)
        white = next((top for top in ranges if brightest <= top), brightest)
    pixels *= 255 / white
    return Image.fromarray(np.rint(np.clip(pixels, 0, 255, out=pixels), out=pixels).astype(np.uint8))
