"""Detectors, readers of images and timm's models."""

import dataclasses
import importlib.util
import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image
from tiny_kinds import save_detector, save_image_reader
from tiny_models import command

import onnxpress
from onnxpress.cli.drawing import draw_answers
from onnxpress.runtime.answer import Answer
from onnxpress.runtime.processors.image import dummy_image
from onnxpress.runtime.sample import Sample
from onnxpress.runtime.tasks import object_detection

IMAGES = [dummy_image(size, seed) for seed, size in enumerate([(200, 150), (77, 310), (64, 64)])]
HAS_TIMM = importlib.util.find_spec("timm") is not None


@pytest.mark.parametrize("family", ["detr", "conditional_detr", "yolos"])
def test_boxes_are_the_pipelines(tmp_path, capsys, family):
    folder = save_detector(tmp_path / "model", family)
    result = onnxpress.build(folder, tmp_path / "out", precision="fp32,int8", samples=8, min_agreement=0.7)
    assert (result.task, result.passed) == ("object-detection", True)
    images = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")
    pipeline = transformers.pipeline("object-detection", folder, image_processor=images)
    for image, ours in zip(
        IMAGES, onnxpress.load(result.bundle, precision="fp32")(IMAGES, threshold=0.01), strict=True
    ):
        theirs = sorted(pipeline(image, threshold=0.01), key=lambda row: -row["score"])
        assert [box.label for box in ours.boxes] == [row["label"] for row in theirs] != []
        np.testing.assert_allclose([box.score for box in ours.boxes], [row["score"] for row in theirs], atol=1e-4)
        corners = [dataclasses.astuple(box)[2:] for box in ours.boxes]
        np.testing.assert_allclose(corners, [list(row["box"].values()) for row in theirs], atol=1.01)

    IMAGES[0].save(photo := tmp_path / "photo.png")
    done = command(capsys, "run", result.bundle, photo, "--threshold", "0.01", "--draw", tmp_path / "drawn")
    assert done.status == 0
    draw_answers([], [], tmp_path / "drawn")  # as for empty standard input
    (drawn,) = (tmp_path / "drawn").iterdir()
    assert Image.open(drawn).size == IMAGES[0].size
    assert Image.open(drawn).tobytes() != Image.open(photo).tobytes() == IMAGES[0].tobytes()


CAT, DOG = [0.9, 0.0, 0.3, 0.3, 0.2, 0.2], [0.0, 0.8, 0.7, 0.7, 0.4, 0.4]
NOTHING = [0.0, 0.0, 0.5, 0.5, 0.1, 0.1]


@pytest.mark.parametrize(
    ("expected", "actual", "agreement"),
    [
        ([CAT, DOG], [DOG, CAT], 1),
        ([CAT, DOG], [CAT, NOTHING], 2 / 3),
        ([CAT, NOTHING], [CAT, CAT], 2 / 3),
        ([CAT], [[0.0, 0.9, *CAT[2:]]], 0),
        ([CAT], [[0.9, 0.0, 0.36, 0.3, 0.2, 0.2]], 0),
        ([[0.52, *CAT[1:]]], [[0.48, *CAT[1:]]], 1),
        ([[0.1, *CAT[1:]]], [[0.0, 0.1, *DOG[2:]]], 0),  # with no box over the threshold, the best still counts
    ],
)
def test_boxes_are_matched_one_to_one_by_label_and_overlap(expected, actual, agreement):
    answers = ([Answer(np.array(rows), Sample())] for rows in (expected, actual))
    assert object_detection.TASK.metric.agreement(*answers) == pytest.approx(agreement)


@pytest.mark.parametrize(("family", "width"), [("trocr", 64), ("gpt2", 32)])
def test_an_images_text_is_what_generate_gives(tmp_path, family, width):
    folder = save_image_reader(tmp_path / "model", family, width)
    result = onnxpress.build(folder, tmp_path / "out", precision="fp32,int8", samples=8, min_agreement=0.7)
    assert (result.task, result.passed) == ("image-to-text", True)
    pixels = transformers.AutoImageProcessor.from_pretrained(folder, backend="pil")(IMAGES, return_tensors="pt")
    ids = transformers.VisionEncoderDecoderModel.from_pretrained(folder).generate(**pixels, max_new_tokens=9)
    expected = transformers.AutoTokenizer.from_pretrained(folder).batch_decode(ids[:, 1:], skip_special_tokens=True)
    assert [item.text for item in onnxpress.load(result.bundle, precision="fp32")(IMAGES, max_new_tokens=9)] == expected


@pytest.mark.skipif(HAS_TIMM, reason="timm is installed")
@pytest.mark.parametrize(
    "config",
    [
        {"architecture": "resnet18", "num_classes": 3, "pretrained_cfg": {}},
        {"architectures": ["DetrForObjectDetection"], "model_type": "detr", "backbone": "resnet50"},
    ],
)
def test_without_timm_the_message_names_the_extra(tmp_path, config):
    folder = save_detector(tmp_path / "model")
    (folder / "config.json").write_text(json.dumps(config))
    with pytest.raises(onnxpress.OnnxpressError, match=r'pip install "\.\[timm\]"'):
        onnxpress.build(folder, tmp_path / "out")


@pytest.mark.skipif(not HAS_TIMM, reason="timm needs a torchvision that suits this build of torch")
@pytest.mark.parametrize(
    ("name", "classes", "crop_mode"),
    [("test_resnet", 5, "center"), ("test_vit", 0, "squash"), ("test_efficientnet", 5, "center")],
)
def test_timms_models_give_timms_answers(tmp_path, name, classes, crop_mode):
    import timm

    torch.manual_seed(0)
    model = timm.create_model(name, num_classes=classes, pretrained_cfg_overlay={"crop_mode": crop_mode}).eval()
    timm.models._hub.save_for_hf(model, tmp_path / "model", safe_serialization=True)
    result = onnxpress.build(tmp_path / "model", tmp_path / "out", precision="fp32", samples=8)
    assert result.passed
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model))
    expected = model(torch.stack([transform(image) for image in IMAGES])).detach()
    found = onnxpress.load(result.bundle)(IMAGES)
    if classes:
        np.testing.assert_allclose([item.labels[0].score for item in found], expected.softmax(1).amax(1), atol=1e-5)
    else:
        np.testing.assert_allclose([item.vector for item in found], expected, atol=1e-4)


def test_a_detector_that_asserts_on_shapes_exports(tmp_path):
    """With random weights, the scores by which it chooses its queries tie on photos, so only the checks can count."""
    result = onnxpress.build(save_detector(tmp_path / "m", "rt_detr_v2"), tmp_path / "out", precision="fp32", samples=8)
    verdicts = [check.passed for check in (*result.checks, *result.library_checks)]
    assert True in verdicts and False not in verdicts
