"""Preprocess recordings as preprocessor_config.json describes. `build` checks the result against Transformers."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from onnxpress.call import BATCH_SIZE, Call
from onnxpress.errors import OnnxpressError
from onnxpress.runtime.media.audio import MAX_STREAMED_MINUTES, Recording, audio_start
from onnxpress.runtime.media.values import as_audio
from onnxpress.runtime.processors.model_files import ModelFiles
from onnxpress.runtime.processors.processor import Batch, Processor, Task, by_length
from onnxpress.runtime.sample import Sample
from onnxpress.runtime.tensors import Array, Tensors

_MAX_RECORDINGS, _BATCH_SECONDS = 8, 60  # in one batch, padding included
_TRIAL_SECONDS: tuple[tuple[float, ...], ...] = ((0.1,), (0.731, 0.731), (1.49, 0.4, 0.93), (11.3,))
_WAVEFORM_SECONDS = 60  # attention's memory grows with the square of the length
_LEAST_SECONDS = 0.1  # more than a model's first convolutions span
_TOP_HERTZ, _DECADES_KEPT = 8000, 8
# Slaney's mel scale is linear up to its knee and logarithmic above it.
_KNEE_HERTZ, _KNEE_MELS, _LOG_STEP = 1000, 15, math.log(6.4) / 27


class AudioProcessor(Processor):
    def __init__(self, task: Task, files: ModelFiles) -> None:
        super().__init__(task, files)
        self.extractor = FeatureExtractor(files.json("preprocessor_config.json"))

    def is_one_input(self, inputs: object, call: Call) -> bool:
        return (isinstance(inputs, np.ndarray) and inputs.dtype.kind in "fi") or super().is_one_input(inputs, call)

    def sample(self, item: object, call: Call) -> Sample:
        try:
            audio = as_audio(item, Path())
        except ValueError as error:
            raise OnnxpressError(
                f"The input {reprlib.repr(item)} {error}. Give a recording or the path of one."
            ) from None
        if audio is None:
            raise OnnxpressError("An input is empty. Give a recording or the path of one.")
        return Sample(audio=audio)

    def batches(self, samples: Sequence[Sample], size: int = BATCH_SIZE) -> Iterator[Batch]:
        extractor = self.extractor
        size = min(size, _MAX_RECORDINGS) if extractor.can_batch else 1
        for start in range(0, len(samples), size):  # a few at a time, since all of them might not fit in memory
            rows = [extractor.encode(self._start(sample)) for sample in samples[start : start + size]]
            for places in by_length([row.shape[-1] for row in rows], size, _BATCH_SECONDS * extractor.rate):
                feed = extractor.pad([rows[place] for place in places])
                yield Batch([start + place for place in places], feed, [None] * len(places))

    def is_truncated(self, sample: Sample) -> bool:
        return self._start(sample).seconds > self.extractor.max_seconds

    def _start(self, sample: Sample) -> Recording:
        return audio_start(sample.audio or "", self.extractor.max_seconds)

    def trial_feeds(self) -> Mapping[str, Tensors]:
        feeds = {}
        for lengths in _TRIAL_SECONDS:
            lengths = lengths if self.extractor.can_batch else (max(lengths),) * len(lengths)
            name = f"{len(lengths)} x {max(lengths):.1f} s{', padded' if len(set(lengths)) > 1 else ''}"
            sounds = [noise(seconds, self.extractor.rate, seed) for seed, seconds in enumerate(lengths)]
            feeds[name] = self.extractor.pad([self.extractor.encode(sound) for sound in sounds])
        return feeds


def noise(seconds: float, rate: int, seed: int = 0) -> Recording:
    """Return test noise whose volume swells and fades at about the rate of syllables."""
    times = np.arange(round(seconds * rate)) / rate
    waveform = np.random.default_rng(seed).normal(0.002, 0.1, len(times)) * np.cos(9 * times) ** 2
    return Recording(waveform.astype(np.float32), rate)


class FeatureExtractor:
    """Turns a recording into a waveform input, or into a fixed-length log-mel spectrogram if the config says so."""

    def __init__(self, config: Mapping[str, Any]) -> None:
        self._config = config
        self._is_spectrogram = "n_fft" in config and "chunk_length" in config
        self.rate = int(config["sampling_rate"])
        self.input_name = "input_features" if self._is_spectrogram else "input_values"
        self.max_seconds = int(config["chunk_length"]) if self._is_spectrogram else _WAVEFORM_SECONDS
        self.takes_mask = not self._is_spectrogram and bool(config.get("return_attention_mask"))
        # Rows share a batch only if none needs padding, or the model can be told where that is.
        self.can_batch = self._is_spectrogram or self.takes_mask

    def decisions(self) -> dict[str, object]:
        seconds = {"least_seconds": _LEAST_SECONDS, "most_seconds": self.max_seconds}
        return {"rate": self.rate, **seconds, "most_minutes": MAX_STREAMED_MINUTES}

    def encode(self, recording: Recording) -> Array:
        """Return the features of the first `max_seconds`, as [samples] or [mel bands, frames]."""
        start = Recording(recording.waveform[: self.max_seconds * recording.rate], recording.rate)
        waveform = start.resampled(self.rate)[: self.max_seconds * self.rate]
        waveform = np.pad(waveform, (0, max(round(_LEAST_SECONDS * self.rate) - len(waveform), 0)))
        if self._is_spectrogram:
            return self._log_mel(self._padded(waveform, self.max_seconds * self.rate))
        if self._config.get("do_normalize", True):
            waveform = (waveform - waveform.mean()) / np.sqrt(waveform.var() + 1e-7)
        return waveform

    def pad(self, rows: Sequence[Array]) -> dict[str, Array]:
        if self._is_spectrogram:
            return {self.input_name: np.stack(rows)}
        lengths = np.array([len(row) for row in rows])
        feed = {self.input_name: np.stack([self._padded(row, lengths.max()) for row in rows])}
        if self.takes_mask:
            feed["attention_mask"] = (np.arange(lengths.max()) < lengths[:, None]).astype(np.int64)
        return feed

    def _padded(self, waveform: Array, length: int) -> Array:
        return np.pad(waveform, (0, length - len(waveform)), constant_values=self._config.get("padding_value", 0))

    def _log_mel(self, waveform: Array) -> Array:
        width, hop = self._config["n_fft"], self._config["hop_length"]
        centred = np.pad(waveform.astype(np.float64), width // 2, "reflect")
        frames = np.lib.stride_tricks.sliding_window_view(centred, width)[::hop][:-1]
        power = np.abs(np.fft.rfft(frames * np.hanning(width + 1)[:-1])) ** 2
        filters = _mel_filters(self._config["feature_size"], np.fft.rfftfreq(width, 1 / self.rate))
        levels = np.log10(np.maximum(filters @ power.T, 1e-10))
        scaled: Array = (np.maximum(levels, levels.max() - _DECADES_KEPT) + 4) / 4
        return scaled.astype(np.float32)


def _mel_filters(bands: int, hertz: Array) -> Array:
    """Return the mel filter bank as [bands, frequencies]: triangles of equal area, evenly spaced in mels."""
    mels = np.linspace(0, _KNEE_MELS + math.log(_TOP_HERTZ / _KNEE_HERTZ) / _LOG_STEP, bands + 2)[:, None]
    edges = _KNEE_HERTZ * np.where(mels < _KNEE_MELS, mels / _KNEE_MELS, np.exp(_LOG_STEP * (mels - _KNEE_MELS)))
    low, peak, high = edges[:-2], edges[1:-1], edges[2:]
    triangles = np.maximum(np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak)), 0)
    filters: Array = triangles * 2 / (high - low)
    return filters
