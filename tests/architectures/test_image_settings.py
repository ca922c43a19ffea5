import json
from types import SimpleNamespace

import numpy as np
import pytest
import transformers
from PIL import Image

from onnxpress.errors import OnnxpressError
from onnxpress.export.image_settings import matching_settings, needs_torchvision, unchecked_settings
from onnxpress.export.preprocessors import image_preprocessor
from onnxpress.runtime.processors.image import ImageTransform

SQUARE = {"height": 48, "width": 48}


def picture(width, height):
    return Image.fromarray(np.random.default_rng(1).integers(0, 256, (5, 7, 3), np.uint8)).resize((width, height))


def processor(name, **settings):
    return getattr(transformers, f"{name}ImageProcessorPil")(**settings)


def assert_same(theirs, config, image):
    expected = theirs(image, return_tensors="np")["pixel_values"][0]
    np.testing.assert_allclose(ImageTransform(config).encode(image), expected, atol=0.03 * np.abs(expected).max())


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("EfficientNet", {"size": SQUARE}),
        ("EfficientNet", {"size": SQUARE, "include_top": False, "rescale_offset": True}),
        ("Levit", {}),
        ("MobileViT", {}),
        ("PoolFormer", {}),
        ("PoolFormer", {"size": {"shortest_edge": 384}, "crop_size": {"height": 384, "width": 384}}),
        ("ConvNext", {"size": {"shortest_edge": 224}}),
        ("ConvNext", {"size": {"shortest_edge": 384}}),
        ("Donut", {"size": {"height": 96, "width": 64}}),
        ("Donut", {"size": {"height": 96, "width": 64}, "do_align_long_axis": True}),
    ],
)
def test_a_processor_is_matched_on_other_pictures_too(name, settings, tmp_path):
    theirs = processor(name, **settings)
    found = matching_settings(theirs, "model", None)
    found.save(tmp_path)
    assert not found.notes
    for size in ((90, 140), (400, 260), (77, 77)):
        assert_same(theirs, json.loads((tmp_path / "preprocessor_config.json").read_text()), picture(*size))


@pytest.mark.parametrize(
    ("name", "settings", "side"), [("GLPN", {}, 224), ("TextNet", {"size": {"shortest_edge": 64}}, 64)]
)
def test_a_processor_that_keeps_the_shape_gets_a_square_and_says_so(name, settings, side, tmp_path):
    found = matching_settings(processor(name, **settings), "model", None)
    assert found.shape == (3, side, side)
    assert f"{side} x {side}" in found.notes[0]
    assert_same(processor(name, **settings), found.config, picture(side, side))
    found.save(tmp_path)  # and other loaders read the bundle's file as we do
    assert_same(transformers.AutoImageProcessor.from_pretrained(tmp_path), found.config, picture(300, 410))


def test_a_processor_that_does_something_else_is_refused():
    with pytest.raises(OnnxpressError, match="does more than resize"):
        matching_settings(processor("Perceiver"), "model", None)


@pytest.mark.parametrize(("kind", "needed"), [("DINOv3ViTImageProcessorFast", True), ("ViTImageProcessor", False)])
def test_which_processors_need_torchvision(kind, needed, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.utils, "is_torchvision_available", lambda: False)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"image_processor_type": kind}))
    assert needs_torchvision(tmp_path) == needed


def test_without_torchvision_only_plain_settings_are_taken_on_trust():
    plain = {"image_processor_type": "Some", "size": SQUARE, "do_pad": None}
    assert "Install torchvision to check" in unchecked_settings(plain, "model").notes[0]
    for odd in ({"resize_short": 256}, {"size": {"shortest_edge": 48}}):
        with pytest.raises(OnnxpressError, match=f"needs torchvision.*{next(iter(odd))}"):
            unchecked_settings(plain | odd, "model")


@pytest.mark.parametrize(("kind", "on_trust"), [("DINOv3ViTImageProcessorFast", True), ("ViTImageProcessor", False)])
def test_a_checkpoint_gets_its_preprocessor_with_or_without_the_check(kind, on_trust, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.utils, "is_torchvision_available", lambda: False)
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({"image_processor_type": kind, "size": SQUARE}))
    checkpoint = SimpleNamespace(folder=tmp_path, options=SimpleNamespace(model="model", trust_remote_code=False))
    notes = image_preprocessor(checkpoint).notes
    assert any("Install torchvision" in note for note in notes) == on_trust
