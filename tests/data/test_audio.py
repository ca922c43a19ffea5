import io
import json
from pathlib import Path

import numpy as np
import pytest
import soundfile

from onnxpress.data import built_in
from onnxpress.data.built_in import built_in_samples
from onnxpress.data.reading import read_samples
from onnxpress.errors import OnnxpressError
from onnxpress.runtime import sample as roles
from onnxpress.runtime.media import audio
from onnxpress.runtime.media.audio import Recording, open_audio, recording_of
from onnxpress.runtime.sample import Kind


def tone(rate, hertz=440, seconds=0.5):
    return (0.5 * np.sin(2 * np.pi * hertz * np.arange(int(rate * seconds)) / rate)).astype(np.float32)


def save(path, rate=16000):
    path.parent.mkdir(exist_ok=True)
    soundfile.write(path, tone(rate), rate)
    return path


def read(data, **columns):
    return read_samples(data, roles.SPEECH, columns, 10)


@pytest.mark.parametrize(
    ("name", "subtype", "rate", "channels"),
    [
        ("a.wav", "PCM_U8", 8000, 1),
        ("a.wav", "PCM_16", 44100, 2),
        ("a.WAV", "PCM_24", 48000, 6),
        ("a.wav", "PCM_32", 22050, 1),
        ("a.wav", "FLOAT", 96000, 2),
        ("a.wav", "ULAW", 8000, 1),
        ("a.flac", "PCM_16", 16000, 1),
        ("a.ogg", "VORBIS", 44100, 2),
        ("a.mp3", None, 44100, 1),
    ],
)
def test_every_form_gives_the_same_sound(tmp_path, name, subtype, rate, channels):
    gains = np.linspace(0.5, 1.5, channels) if channels > 1 else np.ones(1)
    soundfile.write(tmp_path / name, tone(rate)[:, None] * gains, rate, subtype)
    waveform = open_audio(tmp_path / name).resampled(16000)
    assert waveform.dtype == np.float32
    np.testing.assert_allclose(waveform[800:7200], tone(16000)[800:7200], atol=0.03)


def test_resampling_drops_what_the_new_rate_cannot_hold():
    assert np.abs(Recording(tone(44100, 9000), 44100).resampled(16000)[800:-800]).max() < 1e-4


def test_a_wav_file_from_a_pipe_states_no_length(tmp_path):
    content = bytearray(save(tmp_path / "a.wav").read_bytes())
    content[4:8] = content[40:44] = b"\xff" * 4
    (tmp_path / "a.raw").write_bytes(content)  # nor does the name decide the format
    assert open_audio(tmp_path / "a.raw").seconds == 0.5


@pytest.mark.parametrize("array", [tone(8000), (tone(8000) * 32768).astype(np.int16), [tone(8000)] * 2])
def test_arrays_come_to_one_channel_at_full_scale(array):
    for form in (array, np.transpose(array)):
        np.testing.assert_allclose(recording_of(form, 8000).waveform, tone(8000), atol=1e-4)


def test_bad_recordings_are_refused_with_their_cause(tmp_path, monkeypatch):
    soundfile.write(tmp_path / "empty.wav", np.zeros(0), 16000)
    soundfile.write(tmp_path / "nan.wav", np.full(9, np.nan), 16000, "FLOAT")
    soundfile.write(tmp_path / "slow.wav", np.zeros(9), 1)
    soundfile.write(tmp_path / "long.wav", np.zeros(4000 * 61), 4000)
    (tmp_path / "phone.m4a").write_bytes(b"\0\0\0 ftypM4A " * 9)
    monkeypatch.setattr(audio, "MAX_MINUTES", 1)
    causes = {"empty.wav": "is empty", "nan.wav": "NaN", "slow.wav": "samples a second", "long.wav": "longer than"}
    for name, cause in {**causes, "phone.m4a": "damaged", "gone.wav": "does not exist", "": "Cannot read"}.items():
        with pytest.raises(OnnxpressError, match=f"item 1: .*{cause}"):
            read([tmp_path / name])
    for value, cause in (({"array": [0.1]}, "sampling_rate"), ({"array": ["a"], "sampling_rate": 8000}, "floats")):
        with pytest.raises(OnnxpressError, match=cause):
            read([{"audio": value}])


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("d.jsonl", json.dumps({"audio": "clips/a.wav", "text": "007", "seconds": 0.5})),
        ("d.jsonl", json.dumps({"audio_filepath": "clips\\a.wav", "text": "007", "label": "speaker 3"})),
        ("d.csv", "File Name;Transcription\nclips/a.wav;007\n;lost\n"),
        ("d.tsv", "client_id\tpath\tsentence\nx\tclips/a.wav\t007\n"),
    ],
)
def test_data_files_name_recordings_and_transcripts(tmp_path, name, content):
    path = save(tmp_path / "clips/a.wav")
    (tmp_path / name).write_text(content)
    assert [(sample.audio, sample.label, sample.text) for sample in read(tmp_path / name).samples] == [
        (path, "007", None)
    ]


def test_data_sets_hold_the_sound_itself():
    soundfile.write(file := io.BytesIO(), tone(8000), 8000, format="FLAC")
    values = [{"bytes": file.getvalue(), "path": "gone"}, {"array": tone(8000), "sampling_rate": 8000, "path": "gone"}]
    found = read([{"audio": value, "said": "hello"} for value in values], text="said").samples
    assert [(sample.audio.seconds, sample.label) for sample in found] == [(0.5, "hello")] * 2


def test_a_folder_has_its_transcripts_beside_the_recordings(tmp_path):
    first, second = save(tmp_path / "a.1.wav"), save(tmp_path / "speaker/b.flac")
    (tmp_path / "a.1.txt").write_text("two\nlines\n")
    (tmp_path / "notes.txt").write_text("no recording has this name")
    found = read(tmp_path)
    assert [(sample.audio, sample.label) for sample in found.samples] == [(first, "two lines"), (second, None)]
    assert "1 (first: notes.txt)" in found.notes[0]
    assert read(first).samples[0].audio == first
    for kind in (roles.TEXTS, roles.IMAGES):
        with pytest.raises(OnnxpressError, match="is a recording, but"):
            read_samples(first, kind, {}, 1)


def test_built_in_recordings_are_small_and_credited():
    paths = [sample.audio for sample in built_in_samples(Kind.AUDIO).samples]
    credits = (Path(built_in.__file__).parent / "packaged/CREDITS.md").read_text("utf-8")
    assert len(paths) == 12
    assert sum(path.stat().st_size for path in paths) < 600_000
    assert all(f"`{path.name}`" in credits and 1 < open_audio(path).seconds < 5 for path in paths)
