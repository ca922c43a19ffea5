from collections import Counter
from pathlib import Path

import pytest

from onnxpress.data import built_in
from onnxpress.data.built_in import built_in_samples
from onnxpress.errors import OnnxpressError
from onnxpress.runtime.sample import Kind


def test_texts_are_distinct_and_every_slice_has_long_and_foreign_ones():
    found = built_in_samples(Kind.TEXT)
    texts = [sample.text for sample in found.samples]
    assert found.built_in
    assert found.available == len(set(texts)) >= 150
    assert not any(sample.text_pair or sample.label for sample in found.samples)
    for start in range(len(texts) - 32):
        assert any(len(text.split()) >= 80 for text in texts[start : start + 32])
        assert not all(text.isascii() for text in texts[start : start + 32])


def test_each_question_has_four_passages():
    pairs = built_in_samples(Kind.PAIR).samples
    assert list(Counter(pair.text for pair in pairs).values()) == [4] * 24
    assert len({pair.text_pair for pair in pairs}) == 96


def test_images_are_distinct_and_the_same_each_time():
    first, second = ([sample.image for sample in built_in_samples(Kind.IMAGE).samples] for _ in range(2))
    assert first == second
    assert len({image.tobytes() for image in first}) == 32
    assert {image.mode for image in first} == {"RGB"}


def test_photos_are_small_and_credited():
    packaged = Path(built_in.__file__).parent / "packaged"
    photos = list((packaged / "photos").iterdir())
    assert sum(photo.stat().st_size for photo in photos) < 400_000
    assert all(f"`{photo.name}`" in (packaged / "CREDITS.md").read_text("utf-8") for photo in photos)


def test_there_are_no_built_in_feeds():
    with pytest.raises(OnnxpressError, match="--data"):
        built_in_samples(Kind.FEED)
