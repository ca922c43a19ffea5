"""Recordings as phones, browsers and pipes write them are heard whole. PyAV's encoders make the files."""

import io

import av
import numpy as np
import pytest

from onnxpress.errors import OnnxpressError
from onnxpress.runtime.media.audio import open_audio

RATE, SECONDS = 48_000, 6
# Every format that OpenAI's transcription route lists, by its container and codec.
FORMATS = {
    "flac": ("flac", "flac"),
    "mp3 and mpga": ("mp3", "libmp3lame"),
    "mp4": ("mp4", "aac"),
    "mpeg": ("mpeg", "mp2"),
    "m4a": ("ipod", "aac"),
    "ogg": ("ogg", "libopus"),
    "wav": ("wav", "pcm_s16le"),
    "webm": ("webm", "libopus"),
}


class Pipe(io.BytesIO):
    """An encoder cannot go back to write the length into the header."""

    def seekable(self):
        return False


def encoded(container, codec, hertz=440, file_type=io.BytesIO):
    sound = 0.5 * np.sin(2 * np.pi * hertz * np.arange(RATE * SECONDS) / RATE)
    frame = av.AudioFrame.from_ndarray(sound[None].astype(np.float32), "flt", "mono")
    frame.rate, frame.pts = RATE, 0
    with av.open(file := file_type(), "w", container) as output:
        stream = output.add_stream(codec, RATE, layout="mono")
        output.mux([*stream.encode(frame), *stream.encode(None)])
    return file.getvalue()


def pitch_of_the_last_second(recording):
    return np.abs(np.fft.rfft(recording.waveform[-recording.rate :])).argmax()


@pytest.mark.parametrize("name", FORMATS)
def test_each_format_is_heard_whole(name):
    recording = open_audio(encoded(*FORMATS[name]))
    assert (recording.seconds, pitch_of_the_last_second(recording)) == (pytest.approx(SECONDS, abs=0.1), 440)


@pytest.mark.parametrize("name", ["flac", "mp3 and mpga", "ogg", "wav", "webm"])
def test_a_file_without_its_length_is_heard_whole(name):
    assert open_audio(encoded(*FORMATS[name], file_type=Pipe)).seconds == pytest.approx(SECONDS, abs=0.1)


@pytest.mark.parametrize("name", ["mp3 and mpga", "ogg"])
def test_joined_files_are_heard_to_the_end_of_the_last(name):
    recording = open_audio(encoded(*FORMATS[name]) + encoded(*FORMATS[name], hertz=880))
    assert (recording.seconds, pitch_of_the_last_second(recording)) == (pytest.approx(2 * SECONDS, abs=0.2), 880)


def test_a_file_that_breaks_off_is_refused():
    whole = encoded(*FORMATS["flac"])
    with pytest.raises(OnnxpressError, match=r"breaks off|damaged"):
        open_audio(whole[: len(whole) // 2])


def test_a_playlist_opens_no_other_file(tmp_path):
    (tmp_path / "private.wav").write_bytes(encoded(*FORMATS["wav"]))
    (tmp_path / "list.wav").write_text("ffconcat version 1.0\nfile private.wav\n", encoding="utf-8")
    with pytest.raises(OnnxpressError, match="cannot be read"):
        open_audio(tmp_path / "list.wav")
