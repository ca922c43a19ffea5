import numpy as np
import pytest
import soundfile
import transformers
from tiny_senses import save_wav2vec2

import onnxpress
from onnxpress.runtime.processors.audio import noise

SOUNDS = [noise(seconds, 16000, seed).waveform for seed, seconds in enumerate((0.6, 1.7, 1.1))]


@pytest.mark.parametrize("masked", [False, True])
def test_it_is_detected_and_agrees_with_the_pipeline(tmp_path, masked):
    model = save_wav2vec2(tmp_path / "m", masked, head="Wav2Vec2ForSequenceClassification")
    for number in range(18):
        (folder := tmp_path / "data" / f"LABEL_{number // 9}").mkdir(parents=True, exist_ok=True)
        soundfile.write(folder / f"{number}.wav", noise(0.5, 16000, number).waveform, 16000)
    result = onnxpress.build(model, tmp_path / "out", precision="fp32", data=tmp_path / "data")
    assert (result.task, result.passed, result.files[0].fidelity.score.measure) == (
        "audio-classification",
        True,
        "accuracy",
    )

    pipeline = transformers.pipeline("audio-classification", str(model))
    found = onnxpress.run(result.bundle, [{"array": sound, "sampling_rate": 16000} for sound in SOUNDS])
    for sound, prediction in zip(SOUNDS, found, strict=True):
        expected = pipeline(sound)
        assert [label.label for label in prediction.labels] == [row["label"] for row in expected]
        np.testing.assert_allclose(
            [label.score for label in prediction.labels], [row["score"] for row in expected], atol=1e-4
        )
