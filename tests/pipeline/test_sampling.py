from types import SimpleNamespace

import pytest

from onnxpress.pipeline.sampling import choose_samples, split_samples
from onnxpress.samples.sample import Kind


@pytest.mark.parametrize(
    ("kind", "generates", "count"), [(Kind.TEXT, False, 8), (Kind.PAIR, False, 8), (Kind.TEXT, True, 2)]
)
def test_stored_answers_cover_short_and_long_texts(kind, generates, count):
    feeder = SimpleNamespace(suited=lambda sample: sample, for_calibration=lambda sample, number: sample)
    frontend = SimpleNamespace(task=SimpleNamespace(kind=kind, generates=generates), feeder=feeder)
    references = split_samples(frontend, [], choose_samples(frontend, [], None, None, None)).references
    words = [len(f"{sample.text} {sample.text_pair or ''}".split()) for sample in references]
    assert len({(sample.text, sample.text_pair) for sample in references}) == count
    assert min(words) < 32 < max(words)
