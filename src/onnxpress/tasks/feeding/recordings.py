"""Recordings."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from onnxpress.samples.audio import Recording, open_audio
from onnxpress.samples.sample import Sample
from onnxpress.tasks.encoding.audio import AudioEncoder
from onnxpress.tasks.feeding.feeder import Batch, Feeder, by_length
from onnxpress.tasks.task import Tensors

_MAX_RECORDINGS = 8
_MAX_SECONDS = 60  # in one batch, padding included
_TRIAL_SECONDS: tuple[tuple[float, ...], ...] = ((0.1,), (0.731, 0.731), (1.49, 0.4, 0.93), (11.3,))


class AudioFeeder(Feeder):
    def __init__(self, encoder: AudioEncoder) -> None:
        self.encoder = encoder

    def batches(self, samples: Sequence[Sample], size: int) -> Iterator[Batch]:
        size = min(size, _MAX_RECORDINGS) if self.encoder.can_batch else 1
        for start in range(0, len(samples), size):  # a few at a time, since all of them might not fit in memory
            rows = [self.encoder.encode(open_audio(sample.audio or "")) for sample in samples[start : start + size]]
            for places in by_length([row.shape[-1] for row in rows], size, _MAX_SECONDS * self.encoder.rate):
                feed = self.encoder.pad([rows[place] for place in places])
                yield Batch([start + place for place in places], feed, [None] * len(places))

    def is_truncated(self, sample: Sample) -> bool:
        return open_audio(sample.audio or "").seconds > self.encoder.max_seconds

    def trial_feeds(self) -> Mapping[str, Tensors]:
        feeds = {}
        for lengths in _TRIAL_SECONDS:
            lengths = lengths if self.encoder.can_batch else (max(lengths),) * len(lengths)
            name = f"{len(lengths)} x {max(lengths):.1f} s{', padded' if len(set(lengths)) > 1 else ''}"
            sounds = [noise(seconds, self.encoder.rate, seed) for seed, seconds in enumerate(lengths)]
            feeds[name] = self.encoder.pad([self.encoder.encode(sound) for sound in sounds])
        return feeds


def noise(seconds: float, rate: int, seed: int = 0) -> Recording:
    """Swelling and fading about as fast as syllables do."""
    times = np.arange(round(seconds * rate)) / rate
    waveform = np.random.default_rng(seed).normal(0.002, 0.1, len(times)) * np.cos(9 * times) ** 2
    return Recording(waveform.astype(np.float32), rate)
