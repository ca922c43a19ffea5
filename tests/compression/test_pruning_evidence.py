"""The rows by which a pruned model is judged."""

import io

import numpy as np
import pytest
from PIL import Image

from onnxpress.data.built_in import built_in_samples
from onnxpress.evaluation.near_copies import distinct_samples
from onnxpress.evaluation.perturbing import perturbed
from onnxpress.runtime.media.audio import Recording, open_audio
from onnxpress.runtime.media.images import open_image
from onnxpress.runtime.sample import Kind, Sample


def near_copy(sample, number):
    if sample.image is not None:
        photo = open_image(sample.image)
        photo.resize((photo.width * 3 // 4, photo.height * 3 // 4)).save(file := io.BytesIO(), "JPEG", quality=90)
        return Sample(image=Image.open(file))
    if sample.audio is not None:
        sound = open_audio(sample.audio)
        return Sample(audio=Recording(sound.waveform / 2, sound.rate))
    if sample.text_pair is not None:
        return Sample(sample.text, f"{sample.text_pair} {number}")
    return Sample(f"{sample.text.upper()} {number}")


@pytest.mark.parametrize("kind", [Kind.TEXT, Kind.PAIR, Kind.IMAGE, Kind.AUDIO])
def test_near_copies_are_dropped_and_other_samples_are_kept(kind):
    samples = [s for s in built_in_samples(kind).samples if s.text is None or len((s.text_pair or s.text).split()) > 3]
    kept = distinct_samples([*samples, *(near_copy(sample, number) for number, sample in enumerate(samples))])
    assert len(set(kept) & set(samples)) >= 0.95 * len(samples) and len(kept) <= 1.1 * len(samples)


def test_one_document_under_two_queries_and_arrays_that_differ_are_distinct():
    pairs = [Sample(query, "the same long document about bees") for query in ("who makes honey", "where is Oslo")]
    feeds = [Sample(feed={"x": np.array([number])}) for number in (1, 2, 1)]
    assert distinct_samples(pairs) == pairs and distinct_samples(feeds) == feeds[:2]


def test_perturbed_samples_are_new_but_close():
    texts = [Sample(" ".join(map(str, range(start, start + 50))), label="1") for start in range(20)]
    kept = [len(new.text.split()) / 50 for new in perturbed(texts)]
    assert 0.85 < np.mean(kept) < 0.95 and not any(new.label for new in perturbed(texts))
    photo, sound = (built_in_samples(kind).samples[0] for kind in (Kind.IMAGE, Kind.AUDIO))
    cropped, cut = perturbed([photo, sound])
    assert np.prod(cropped.image.size) / np.prod(open_image(photo.image).size) == pytest.approx(0.9, abs=0.02)
    assert cut.audio.seconds / open_audio(sound.audio).seconds == pytest.approx(0.9, abs=0.01)
