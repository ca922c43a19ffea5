"""Any recording that libsndfile reads, as one channel of floats."""

from __future__ import annotations

import collections
import contextlib
import io
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import IO

import numpy as np
import numpy.typing as npt
import soundfile
import soxr

from onnxpress.errors import OnnxpressError, first_line

Waveform = npt.NDArray[np.float32]

MAX_MINUTES = 30  # of a recording that is held whole
MAX_STREAMED_MINUTES = 360
_LEAST_RATE, _MOST_RATE = 4_000, 384_000
_BLOCK_FRAMES = 1 << 16
_MOST_CHANNELS = 8  # in an array, where only its length tells the axis of channels from that of time
_READABLE = (".wav", ".wave", ".flac", ".ogg", ".oga", ".opus", ".mp3", ".aif", ".aiff", ".au", ".caf", ".sph")
_NEED_CONVERTING = (".m4a", ".aac", ".wma", ".amr", ".webm")  # named as recordings, so that the advice reaches the user


@dataclass(frozen=True, eq=False)
class Recording:
    waveform: Waveform  # full scale is 1
    rate: int  # samples a second

    @property
    def seconds(self) -> float:
        return len(self.waveform) / self.rate

    def resampled(self, rate: int) -> Waveform:
        if rate == self.rate:
            return self.waveform
        resampled: Waveform = soxr.resample(self.waveform, self.rate, rate)
        return resampled


def open_audio(audio: Path | str | Recording) -> Recording:
    """Several channels are averaged."""
    if isinstance(audio, Recording):
        return audio
    with _opened(audio) as file:
        return _read(file, str(audio))


def audio_blocks(audio: Path | str | Recording) -> Iterator[Recording]:
    """Like `open_audio`, a few seconds at a time."""
    if isinstance(audio, Recording):
        yield audio
        return
    with _opened(audio) as file:
        yield from _blocks(file, str(audio), MAX_STREAMED_MINUTES)


@contextlib.contextmanager
def _opened(audio: Path | str) -> Iterator[IO[bytes]]:
    try:
        with Path(audio).open("rb") as file:
            yield file
    except (FileNotFoundError, NotADirectoryError, ValueError):
        raise OnnxpressError(f"The recording {audio} does not exist. Check its path.") from None
    except OSError as error:
        raise OnnxpressError(f"Cannot read the recording {audio}: {error.strerror}. Check its path.") from None


def decode_audio(content: bytes, name: str) -> Recording:
    """Like `open_audio`, for the bytes of an audio file."""
    return _read(io.BytesIO(content), name)


def recording_of(array: object, rate: object) -> Recording:
    """From floats or PCM integers, with or without an axis of channels. ValueError says what is wrong."""
    if not isinstance(rate, Real) or not float(rate).is_integer():
        raise ValueError("has no sampling_rate that is a whole number")
    try:
        numbers = np.asarray(array)
    except (ValueError, TypeError, RuntimeError):
        raise ValueError("is not an array of numbers") from None
    if numbers.dtype.kind != "f" and numbers.dtype not in (np.int16, np.int32):  # nothing tells the others' full scale
        raise ValueError("is not an array of floats, int16 or int32")
    if numbers.ndim != 1 and (numbers.ndim != 2 or not 0 < min(numbers.shape) <= _MOST_CHANNELS):
        raise ValueError(f"has the shape {list(numbers.shape)}, which is not that of one recording")
    waveform = numbers.astype(np.float32) / (1 if numbers.dtype.kind == "f" else -float(np.iinfo(numbers.dtype).min))
    waveform = waveform if waveform.ndim == 1 else waveform.mean(int(np.argmin(waveform.shape)))
    _check_extent(len(waveform), int(float(rate)))
    return _sound(waveform, int(float(rate)))


def has_audio_suffix(path: Path) -> bool:
    return path.suffix.lower() in (*_READABLE, *_NEED_CONVERTING)


def _read(file: IO[bytes], name: str) -> Recording:
    blocks = list(_blocks(file, name, MAX_MINUTES))
    return Recording(np.concatenate([block.waveform for block in blocks]), blocks[0].rate)


def _blocks(file: IO[bytes], name: str, minutes: int) -> Iterator[Recording]:
    def counted(sound: soundfile.SoundFile) -> Iterator[Waveform]:
        frames = 0
        while len(block := sound.read(_BLOCK_FRAMES, "float32", always_2d=True)):
            _check_extent(frames := frames + len(block), sound.samplerate, minutes)
            yield block.mean(1)
        if not frames:
            raise ValueError("is empty")

    try:
        with soundfile.SoundFile(_Unnamed(file)) as sound:
            # A header may overstate the length, or leave it open. Then the frames are counted before any is used.
            if sound.frames > minutes * 60 * sound.samplerate:
                collections.deque(counted(sound), maxlen=0)
        file.seek(0)
        with soundfile.SoundFile(_Unnamed(file)) as sound:
            yield from (_sound(block, sound.samplerate) for block in counted(sound))
    except soundfile.LibsndfileError as error:
        raise OnnxpressError(
            f"The recording {name} is damaged, or in a format that cannot be read ({error.error_string.rstrip('.')}). "
            "Convert it to WAV, FLAC, Ogg or MP3, as with `ffmpeg -i IN OUT.wav`."
        ) from None
    except ValueError as error:
        raise OnnxpressError(f"The recording {name} {first_line(error)}. Correct it or leave it out.") from None


class _Unnamed:
    """Hides a file's name, from which soundfile would take a ".raw" file for one without a header."""

    def __init__(self, file: IO[bytes]) -> None:
        self.read, self.seek, self.tell = file.read, file.seek, file.tell


def _check_extent(frames: int, rate: int, minutes: int = MAX_MINUTES) -> None:
    if not _LEAST_RATE <= rate <= _MOST_RATE:
        raise ValueError(f"has {rate:,} samples a second, and not {_LEAST_RATE:,} to {_MOST_RATE:,}")
    if frames > minutes * 60 * rate:
        raise ValueError(f"is longer than {minutes} minutes")


def _sound(waveform: Waveform, rate: int) -> Recording:
    if not waveform.size:
        raise ValueError("is empty")
    if not np.isfinite(waveform).all():
        raise ValueError("holds NaN or infinity")
    return Recording(waveform, rate)
