"""Decode audio with FFmpeg's libraries, through PyAV. A bad file raises ValueError with the reason."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from typing import IO, Any

import numpy as np
import numpy.typing as npt

from onnxpress.errors import needing_an_extra

# FFmpeg also reads playlists, which name other files and addresses. These formats hold their sound themselves.
_FORMATS = "wav,w64,flac,ogg,mp3,mov,matroska,aac,aiff,au,caf,nistsphere,asf,amr,mpeg,mpegts,avi,ac3,eac3,wv"
_OPTIONS = {"format_whitelist": _FORMATS, "protocol_whitelist": "none"}
_EXACT_LENGTH = ("flac", "mov")  # the formats whose header can be trusted to state the whole length
_BLOCK_FRAMES = 1 << 16
# A tag between two joined MP3 files makes a packet that does not decode. More than a few such packets mean damage.
_MOST_LOST_PACKETS, _MOST_LOST_SHARE = 4, 0.01
_UNREADABLE = "is damaged, or in a format that cannot be read"


def import_decoder() -> Any:
    with needing_an_extra("Reading a recording", "audio"):
        import av
    return av


def decoded_blocks(file: IO[bytes]) -> Iterator[tuple[npt.NDArray[np.float32], int]]:
    """Yield (mono waveform, sampling rate) for the whole file, a few seconds at a time."""
    with _sound_of(file) as (av, stream):
        rate, count = 0, 0
        # Joined files may change their rate or their channels midway, and a resampler takes only one kind of frame.
        for _, frames in itertools.groupby(_frames(av, stream), lambda f: (f.format.name, f.layout.name, f.rate)):
            first = next(frames)
            rate = rate or first.rate
            resampler = av.AudioResampler("flt", rate=rate, frame_size=_BLOCK_FRAMES // first.layout.nb_channels)
            for block in itertools.chain.from_iterable(
                map(resampler.resample, itertools.chain([first], frames, [None]))
            ):
                count += block.samples
                yield block.to_ndarray().reshape(block.samples, -1).mean(1), rate
        is_exact = stream.container.format.name.startswith(_EXACT_LENGTH) and stream.duration
        if is_exact and count and count / rate < (stated := float(stream.duration * stream.time_base)) - 1:
            raise ValueError(f"breaks off after {count / rate:.1f} of its {stated:.1f} seconds")


def counted_seconds(file: IO[bytes], most: float) -> float:
    """Sum the packets' durations until they pass `most` seconds. Nothing is decoded, and no header is trusted."""
    with _sound_of(file) as (_, stream):
        ticks, limit = 0, most / stream.time_base
        for packet in stream.container.demux(stream):
            if (ticks := ticks + max(packet.duration or 0, 0)) > limit:
                break
        return float(ticks * stream.time_base)


@contextlib.contextmanager
def _sound_of(file: IO[bytes]) -> Iterator[tuple[Any, Any]]:
    """Open a file, and yield the PyAV module and the file's only audio stream."""
    av = import_decoder()
    file.seek(0)
    try:
        with av.open(_Unnamed(file), mode="r", container_options=_OPTIONS, metadata_errors="ignore") as container:
            streams = [stream for stream in container.streams.audio if stream.codec_context is not None]
            if len(streams) != 1:
                raise ValueError(f"has {len(streams)} sound tracks, and not one")
            yield av, streams[0]
    except av.FFmpegError as error:
        raise ValueError(f"{_UNREADABLE} ({error.strerror})") from None


def _frames(av: Any, stream: Any) -> Iterator[Any]:
    packets = lost = 0
    for packet in stream.container.demux(stream):
        packets += 1
        try:
            frames = packet.decode()
        except av.InvalidDataError:
            frames, lost = [], lost + 1
        for frame in frames:
            frame.pts = None  # joined files start their clocks again, which a resampler would take for a gap
            yield frame
    if lost and (stream.container.format.name != "mp3" or lost > max(_MOST_LOST_PACKETS, _MOST_LOST_SHARE * packets)):
        raise ValueError(f"is damaged: {lost:,} of its {packets:,} packets cannot be decoded")


class _Unnamed:
    """Hides a file's name, so that its content alone decides its format."""

    def __init__(self, file: IO[bytes]) -> None:
        self.read, self.tell, self._file = file.read, file.tell, file

    def seek(self, offset: int, whence: int) -> int:
        try:
            return self._file.seek(offset, whence)
        except (OSError, ValueError, OverflowError):  # a damaged header may point anywhere
            return -1
