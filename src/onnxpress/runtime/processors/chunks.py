"""Transcribe a recording of any length in chunks that end at pauses, holding only a batch of them at a time."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence

import numpy as np

from onnxpress.call import Call, OnText
from onnxpress.results import Prediction, Segment
from onnxpress.runtime.media.audio import Recording, Waveform, audio_blocks
from onnxpress.runtime.sample import Sample

_AT_ONCE, _SAMPLES_AT_ONCE = 8, 24_000_000  # chunks and audio samples in a batch; the second binds only at high rates
_Chunk = tuple[int, float, Recording]  # with its recording's number, and the time at which it starts
_FRAME_SECONDS, _PAUSE_FRAMES = 0.02, 15


def transcribe_in_chunks(
    samples: Sequence[Sample], seconds: int, transcribe: Callable[[list[Sample], Call], list[Prediction]], call: Call
) -> list[Prediction]:
    """Split each recording into chunks of at most `seconds`, run `transcribe` on them, and join the transcripts."""
    segments: list[list[Segment]] = [[] for _ in samples]
    chunk_predictions: list[list[Prediction]] = [[] for _ in samples]
    chunks = (
        (number, start, sound)
        for number, sample in enumerate(samples)
        for start, sound in split_at_pauses(audio_blocks(sample.audio or ""), seconds)
    )
    while batch := _next_batch(chunks, 1 if call.on_text else min(call.batch_size, _AT_ONCE)):
        first = batch[0][0]
        relayed = dataclasses.replace(call, on_text=call.on_text and _relay(call.on_text, first, segments[first]))
        predictions = transcribe([Sample(audio=sound) for _, _, sound in batch], relayed)
        for (number, start, sound), prediction in zip(batch, predictions, strict=True):
            segments[number].append(Segment(prediction.text or "", start, start + sound.seconds))
            chunk_predictions[number].append(prediction)
    return list(map(_transcript, segments, chunk_predictions))


def _next_batch(chunks: Iterator[_Chunk], most: int) -> list[_Chunk]:
    batch: list[_Chunk] = []
    for chunk in itertools.islice(chunks, most):
        batch.append(chunk)
        if sum(len(sound.waveform) for _, _, sound in batch) >= _SAMPLES_AT_ONCE:
            break
    return batch


def _transcript(segments: Sequence[Segment], chunks: Sequence[Prediction]) -> Prediction:
    """Join the chunks' results. The transcript is marked truncated if any chunk hit the decoder's length limit."""
    is_cut = any(chunk.finish_reason == "length" for chunk in chunks)
    return Prediction(
        text=_joined(segments),
        segments=tuple(segments),
        truncated=is_cut,
        finish_reason="length" if is_cut else chunks[-1].finish_reason,
    )


def split_at_pauses(blocks: Iterable[Recording], seconds: int) -> Iterator[tuple[float, Recording]]:
    """Yield (start time, chunk) for chunks of at most `seconds` that cover the recording."""
    held, done, rate = list[Waveform](), 0, 1
    for block in blocks:
        held, rate = [*held, block.waveform], block.rate
        while sum(map(len, held)) > seconds * rate:
            waveform = held[0] if len(held) == 1 else np.concatenate(held)
            cut = _quietest(waveform[: seconds * rate], rate)
            yield done / rate, Recording(waveform[:cut], rate)
            held, done = [waveform[cut:]], done + cut
    yield done / rate, Recording(np.concatenate(held), rate)


def _quietest(waveform: Waveform, rate: int) -> int:
    """Return the index at the middle of the quietest stretch in the waveform's second half. Ties go to the last."""
    frame, half = round(_FRAME_SECONDS * rate), len(waveform) // 2
    frames = waveform[half : half + half // frame * frame].reshape(-1, frame)
    energy = np.convolve(np.square(frames).mean(1), np.ones(min(_PAUSE_FRAMES, len(frames))), "valid")
    first = len(energy) - 1 - int(energy[::-1].argmin())
    return half + (first + min(_PAUSE_FRAMES, len(frames)) // 2) * frame


def _relay(on_text: OnText, number: int, earlier: Sequence[Segment]) -> OnText:
    """Stream a chunk's text under its recording's `number`, spaced from the `earlier` chunks as in the transcript."""
    needs_space = any(segment.text for segment in earlier)

    def relay(_: int, piece: str) -> None:
        nonlocal needs_space
        if piece and needs_space:
            piece, needs_space = _spaced(piece), False
        on_text(number, piece)

    return relay


def _joined(segments: Sequence[Segment]) -> str:
    first, *rest = [segment.text for segment in segments if segment.text] or [""]
    return first + "".join(map(_spaced, rest))


def _spaced(text: str) -> str:
    """Put a space before a chunk's text if it lacks one. Whisper generates its own, and CTC does not."""
    return text if text[0].isspace() else f" {text}"
