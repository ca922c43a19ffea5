from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

from onnxpress.evaluation.sampling import choose_samples, split_samples
from onnxpress.runtime.sample import IMAGES, Columns, Kind


def stand_in(columns, generates=False):
    return SimpleNamespace(
        task=SimpleNamespace(kind=columns.kind, columns=columns),
        generates=generates,
        suited=lambda sample: sample,
        is_truncated=lambda sample: False,
        for_calibration=lambda sample, number: sample,
        batches=lambda samples, size: (SimpleNamespace(feed={"pixels": np.asarray(item.image)}) for item in samples),
    )


@pytest.mark.parametrize(
    ("kind", "generates", "count"), [(Kind.TEXT, False, 8), (Kind.PAIR, False, 8), (Kind.TEXT, True, 2)]
)
def test_stored_answers_cover_short_and_long_texts(kind, generates, count):
    processor = stand_in(Columns(kind), generates)
    references = split_samples(processor, [], choose_samples(processor, [], None, None, None)).references
    words = [len(f"{sample.text} {sample.text_pair or ''}".split()) for sample in references]
    assert len({(sample.text, sample.text_pair) for sample in references}) == count
    assert min(words) < 32 < max(words)


PICTURES = stand_in(IMAGES)


def split_pictures(data=None, limit=None):
    return split_samples(PICTURES, [], choose_samples(PICTURES, [], data, None, limit))


def lights(samples):
    greys = [np.asarray(sample.image.convert("L")) for sample in samples]
    kinds = {
        "dark": lambda grey: grey.max() < 45,
        "bright": lambda grey: grey.mean() > 170,
        "flat": lambda grey: grey.mean() > 70 and np.ptp(grey) < 100,
        "ordinary": lambda grey: 70 < grey.mean() < 170 and np.ptp(grey) > 200,
    }
    return {name for name, holds in kinds.items() if any(map(holds, greys))}


def test_without_data_every_light_calibrates_and_judges():
    split = split_pictures()
    for part in (split.calibration, split.validation, split.test):
        assert lights(part) == {"dark", "bright", "flat", "ordinary"}
    assert not {item.image.tobytes() for item in split.validation} & {item.image.tobytes() for item in split.test}
    few = split_pictures(limit=8)
    assert "dark" in lights(few.calibration) & lights(few.test)


@pytest.mark.parametrize(("count", "varied"), [(3, True), (12, False)])
def test_the_users_photographs_set_the_light_if_they_are_enough_to_tune_on(count, varied):
    split = split_pictures([{"image": Image.new("RGB", (8, 8), (120, 120, shade))} for shade in range(count)])
    assert ("dark" in lights(split.validation)) == varied and "dark" not in lights(split.test)
