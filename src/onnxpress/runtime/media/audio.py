"""Load a recording from a file or an array as a mono float32 waveform."""

from __future__ import annotations

import contextlib
import io
from collections.abc import Generator, Iterator
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import IO

import numpy as np
import numpy.typing as npt
import soxr

from onnxpress.errors import OnnxpressError, first_line
from onnxpress.runtime.media.decoding import counted_seconds, decoded_blocks

Waveform = npt.NDArray[np.float32]

MAX_MINUTES = 30  # for a recording that is loaded into memory at once
MAX_STREAMED_MINUTES = 360
_LEAST_RATE, _MOST_RATE = 4_000, 384_000
_MOST_CHANNELS = 8  # in an array, whose channel axis is told from its time axis only by being shorter
_SUFFIXES = (
    *(".wav", ".wave", ".w64", ".aif", ".aiff", ".au", ".caf", ".sph"),
    *(".flac", ".ogg", ".oga", ".opus", ".mp3", ".mpga"),
    *(".m4a", ".m4b", ".aac", ".wma", ".amr", ".ac3", ".wv", ".mka", ".weba", ".3gp", ".3ga"),
    *(".webm", ".mp4", ".mov", ".mkv", ".mpeg", ".mpg", ".avi"),  # a video's sound is a recording too
)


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


AudioSource = Path | str | bytes | Recording  # bytes are a file's content


def open_audio(source: AudioSource) -> Recording:
    """Decode a whole recording, averaging its channels."""
    return source if isinstance(source, Recording) else _joined(list(audio_blocks(source, MAX_MINUTES)))


def audio_start(source: AudioSource, seconds: float) -> Recording:
    """Decode just over the first `seconds` of a recording, or all of it if it is shorter."""
    blocks, length = [], 0.0
    with contextlib.closing(audio_blocks(source, None)) as stream:
        while length <= seconds and (block := next(stream, None)):
            blocks.append(block)
            length += block.seconds
    return _joined(blocks)


def audio_blocks(source: AudioSource, minutes: int | None = MAX_STREAMED_MINUTES) -> Generator[Recording]:
    """Yield a recording in blocks of a few seconds. A file longer than `minutes` is refused before decoding."""
    if isinstance(source, Recording):
        yield source
        return
    with _opened(source) as file:
        if minutes and counted_seconds(file, 60 * minutes + 1) > 60 * minutes + 1:
            raise ValueError(f"is longer than {minutes} minutes")
        frames = 0
        for waveform, rate in decoded_blocks(file):
            _check_extent(frames := frames + len(waveform), rate, minutes or MAX_STREAMED_MINUTES)
            yield _sound(waveform, rate)
        if not frames:
            raise ValueError("is empty")


def audio_seconds(content: bytes, most: float) -> float:
    """Return an audio file's duration in seconds. Counting stops once it exceeds `most`."""
    with _opened(content) as file:
        return counted_seconds(file, most)


@contextlib.contextmanager
def _opened(source: Path | str | bytes) -> Iterator[IO[bytes]]:
    name = "given as bytes" if isinstance(source, bytes) else source
    try:
        file = io.BytesIO(source) if isinstance(source, bytes) else Path(source).open("rb")  # noqa: SIM115
    except (FileNotFoundError, NotADirectoryError, ValueError):
        raise OnnxpressError(f"The recording {name} does not exist. Check its path.") from None
    except OSError as error:
        raise OnnxpressError(f"Cannot read the recording {name}: {error.strerror}. Check its path.") from None
    try:
        with file:
            yield file
    except (ValueError, OSError) as error:
        raise OnnxpressError(f"The recording {name} {first_line(error)}. Correct it or leave it out.") from None


def _joined(blocks: list[Recording]) -> Recording:
    return blocks[0] if len(blocks) == 1 else Recording(np.concatenate([b.waveform for b in blocks]), blocks[0].rate)


def recording_of(array: object, rate: object) -> Recording:
    """Make a recording from floats or PCM integers, with or without a channel axis. Raises ValueError if invalid."""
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
    return path.suffix.lower() in _SUFFIXES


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
