import io

import numpy as np
import pytest
from PIL import Image

from onnxpress.errors import OnnxpressError
from onnxpress.runtime.media import images
from onnxpress.runtime.media.images import open_image


@pytest.mark.parametrize(
    ("mode", "colour", "suffix", "shown"),
    [
        ("1", 1, "png", (255, 255, 255)),
        ("L", 90, "png", (90, 90, 90)),
        ("I;16", 90 * 257, "png", (90, 90, 90)),
        ("I", 90 * 257, "tif", (90, 90, 90)),
        ("F", 0.2, "tif", (51, 51, 51)),
        ("P", (255, 0, 0), "gif", (255, 0, 0)),
        ("LA", (0, 0), "png", (255, 255, 255)),
        ("RGBA", (255, 0, 0, 128), "png", (255, 127, 127)),
        ("CMYK", (0, 255, 255, 0), "tif", (255, 0, 0)),
    ],
)
def test_every_mode_becomes_the_colour_that_a_viewer_shows(tmp_path, mode, colour, suffix, shown):
    image = Image.new(mode, (4, 3), colour)
    image.save(tmp_path / f"a.{suffix}")
    for source in (image, tmp_path / f"a.{suffix}", str(tmp_path / f"a.{suffix}")):
        assert open_image(source).getpixel((0, 0)) == shown


def test_a_transparent_palette_colour_is_white(tmp_path):
    Image.new("P", (2, 2), (9, 9, 9)).save(tmp_path / "a.png", transparency=0)
    assert open_image(tmp_path / "a.png").getpixel((0, 0)) == (255, 255, 255)


def test_a_turned_photo_is_made_upright_once(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.new("RGB", (8, 4)).save(tmp_path / "a.jpg", exif=exif)
    assert open_image(open_image(tmp_path / "a.jpg")).size == (4, 8)


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP", "BMP", "GIF"])
@pytest.mark.parametrize("share", [0, 0.01, 0.5])
def test_a_cut_file_is_named(tmp_path, form, share):
    content = io.BytesIO()
    Image.fromarray(np.random.default_rng(0).integers(0, 255, (32, 32, 3), np.uint8)).save(content, form)
    (tmp_path / "cut.jpg").write_bytes(content.getvalue()[: int(content.tell() * share)])
    with pytest.raises(OnnxpressError, match=r"cut\.jpg"):
        open_image(tmp_path / "cut.jpg")


def test_missing_and_huge_images_are_named(tmp_path, monkeypatch):
    with pytest.raises(OnnxpressError, match=r"a\.png does not exist"):
        open_image(tmp_path / "a.png")
    Image.new("1", (20, 20)).save(tmp_path / "a.png")
    monkeypatch.setattr(images, "MAX_PIXELS", 399)
    with pytest.raises(OnnxpressError, match=r"a\.png has more than 399 pixels"):
        open_image(tmp_path / "a.png")
