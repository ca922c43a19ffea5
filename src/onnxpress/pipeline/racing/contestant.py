"""One model that `bench` times. It lives in a process of its own."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onnxpress.errors import OnnxpressError
from onnxpress.graph.decoder_ports import DECODER_IDS
from onnxpress.measure.made_up import Case, has_length, make_feed
from onnxpress.measure.timing import peak_memory, time_generating, timed
from onnxpress.pipeline.subjects import open_subject
from onnxpress.sources.source import SourceRequest
from onnxpress.tasks.generation.feeders import DecoderFeeder, EncoderDecoderFeeder
from onnxpress.tasks.generation.generator import Generator


@dataclass(frozen=True)
class Facts:
    name: str
    size: int
    generates: bool
    has_length: bool
    warning: str  # about what its provider leaves to the CPU


class Contestant:
    def open(self, request: SourceRequest, providers: tuple[str, ...], threads: int) -> Facts:
        self._subject = open_subject(request)
        self._run = self._subject.open(providers, threads)
        subject, generates = self._subject, isinstance(self._run, Generator)
        return Facts(
            subject.name, subject.size, generates, has_length(subject.inputs), getattr(self._run, "warning", "")
        )

    def prepare(self, batch: int, length: int, ragged: bool, new_tokens: int) -> None:
        for spec in self._subject.inputs:
            asked = (batch, length) if spec.name == "input_ids" else (batch,) * (len(spec.shape) > 1)
            if any(
                isinstance(fixed, int) and fixed != wanted for fixed, wanted in zip(spec.shape, asked, strict=False)
            ):
                raise OnnxpressError(f"{self._subject.name} takes only {spec.name} of shape {list(spec.shape)}.")
        feeder, self._batch, self._new_tokens = self._subject.frontend.feeder, batch, new_tokens
        side = "left" if isinstance(feeder, DecoderFeeder) else "right"
        self._feed = make_feed(self._subject.inputs, Case(batch, length, side if ragged else ""))
        if isinstance(feeder, EncoderDecoderFeeder):
            self._feed[DECODER_IDS] = np.full((batch, 1), feeder.rules.start)
        self._generating: list[tuple[float, float]] = []
        self.time()

    def time(self) -> float:
        if not isinstance(self._run, Generator):
            return timed(lambda: self._run(self._feed))
        first, each = time_generating(self._run, self._feed, self._new_tokens)
        self._generating.append((first, each))
        return first + each * (self._new_tokens - 1)

    def generating_rates(self) -> tuple[float | None, float | None]:
        """Milliseconds to the first token, and tokens a second after it."""
        if not self._generating:
            return None, None
        first, each = map(float, np.median(self._generating, axis=0))
        return 1e3 * first, self._batch / each

    def peak_memory(self) -> int:
        return peak_memory()
