import json
from types import SimpleNamespace

import numpy as np
import pytest
import transformers
from processors import processor_of

from onnxpress.data.built_in import built_in_samples
from onnxpress.errors import OnnxpressError
from onnxpress.export.checkpoints.speech import audio_preprocessor
from onnxpress.export.hub import find_files
from onnxpress.export.source import SourceOptions
from onnxpress.runtime.answer import Answer
from onnxpress.runtime.media.audio import Recording, open_audio
from onnxpress.runtime.processors.audio import noise
from onnxpress.runtime.sample import Kind, Sample
from onnxpress.runtime.tasks import find_task
from onnxpress.runtime.tasks.ctc import edit_distance

SPEECH = [open_audio(sample.audio) for sample in built_in_samples(Kind.AUDIO).samples[:2]]


def hearing(extractor):
    return processor_of("audio-classification", preprocessor_config=json.loads(extractor.to_json_string()))


def preprocessor(folder, extractor):
    extractor.save_pretrained(folder)
    (folder / "config.json").write_text("{}")
    return audio_preprocessor(find_files(SourceOptions(str(folder))))


@pytest.mark.parametrize("bands", [80, 128])
def test_log_mel_features_are_those_of_transformers(tmp_path, bands):
    extractor = transformers.WhisperFeatureExtractor(feature_size=bands, chunk_length=2)  # cuts the second recording
    made = preprocessor(tmp_path, extractor)
    processor, samples = hearing(extractor), [Sample(audio=sound) for sound in SPEECH]
    (batch,) = processor.batches(samples, 8)
    expected = extractor([sound.waveform for sound in SPEECH], sampling_rate=16000, return_tensors="np")
    np.testing.assert_allclose(batch.feed["input_features"], expected["input_features"], atol=1e-3)
    assert [(spec.name, spec.shape) for spec in made.inputs] == [("input_features", ("batch_size", bands, 200))]
    assert list(map(processor.is_truncated, samples)) == [False, True]


@pytest.mark.parametrize("normalise", [True, False])
def test_padded_waveforms_are_those_of_transformers(tmp_path, normalise):
    extractor = transformers.Wav2Vec2FeatureExtractor(return_attention_mask=True, do_normalize=normalise)
    assert len(preprocessor(tmp_path, extractor).inputs) == 2
    encoder = hearing(extractor).extractor
    expected = extractor([sound.waveform for sound in SPEECH], sampling_rate=16000, padding=True, return_tensors="np")
    feed = encoder.pad([encoder.encode(sound) for sound in SPEECH])
    assert feed.keys() == expected.keys()
    for name, array in feed.items():
        np.testing.assert_allclose(array, expected[name], atol=1e-5)


def test_another_kind_of_features_is_refused(tmp_path):
    with pytest.raises(OnnxpressError, match="SeamlessM4TFeatureExtractor"):
        preprocessor(tmp_path, transformers.SeamlessM4TFeatureExtractor())


def test_lengths_are_bounded_and_recordings_without_a_mask_run_singly():
    processor = hearing(transformers.Wav2Vec2FeatureExtractor())
    samples = [Sample(audio=sound) for sound in (Recording(np.zeros(1, np.float32), 48000), noise(61, 8000))]
    feeds = [batch.feed["input_values"] for batch in processor.batches(samples, 8)]
    assert [feed.shape for feed in feeds] == [(1, 1600), (1, 960_000)]
    assert all(np.isfinite(feed).all() and feed.dtype == np.float32 for feed in feeds)
    assert list(map(processor.is_truncated, samples)) == [False, True]


def test_word_errors_are_counted_over_all_words_without_case_or_punctuation():
    assert [edit_distance(*pair) for pair in (("kitten", "sitting"), ("", "ab"), ("ab", ""))] == [3, 2, 2]
    heard = {"It\u2019s forty-two, Sam.": "IT'S FORTY TWO SAM", "a b c d e f": "A X C E F G"}
    scorer = find_task("automatic-speech-recognition").scorer
    answers = [Answer(np.eye(2)[[number]], Sample(label=spoken)) for number, spoken in enumerate(heard)]
    rows = scorer.tally(answers, SimpleNamespace(decode=lambda ids: [*heard.values()][ids[0]]))
    assert scorer.total(rows) == 3 / 10
