"""Load and time one model for `bench`, inside a worker process."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from onnxpress.errors import OnnxpressError
from onnxpress.evaluation.dummy_inputs import Case, has_length, make_feed
from onnxpress.evaluation.timing import peak_memory, time_generating, timed
from onnxpress.export.source import SourceOptions
from onnxpress.pipeline.loaded_models import load_any
from onnxpress.results import Timing
from onnxpress.runtime.generation.decoder import Generator
from onnxpress.runtime.generation.ports import DECODER_IDS
from onnxpress.runtime.processors.generation import DecoderProcessor, EncoderDecoderProcessor


@dataclass(frozen=True)
class Workload:
    """What every model is timed on."""

    batch_sizes: Sequence[int]
    lengths: Sequence[int]
    ragged: bool
    new_tokens: int
    seconds: float
    providers: tuple[str, ...]


@dataclass(frozen=True)
class Facts:
    name: str
    generates: bool
    has_length: bool
    warning: str  # names the nodes that the execution provider leaves to the CPU


class BenchWorker:
    """Holds one model. It is opened once, and then each shape is prepared, timed many times and summed up."""

    def open(self, request: SourceOptions, workload: Workload, threads: int) -> Facts:
        self._model, self._workload, self._threads = load_any(request), workload, threads
        self._run = self._model.open(workload.providers, threads)
        model, generates = self._model, isinstance(self._run, Generator)
        return Facts(model.name, generates, has_length(model.inputs), getattr(self._run, "warning", ""))

    def prepare(self, batch: int, length: int) -> None:
        for spec in self._model.inputs:
            asked = (batch, length) if spec.name == "input_ids" else (batch,) * (len(spec.shape) > 1)
            if any(
                isinstance(fixed, int) and fixed != wanted for fixed, wanted in zip(spec.shape, asked, strict=False)
            ):
                raise OnnxpressError(f"{self._model.name} takes only {spec.name} of shape {list(spec.shape)}.")
        processor = self._model.processor
        side = "left" if isinstance(processor, DecoderProcessor) else "right"
        self._feed = make_feed(self._model.inputs, Case(batch, length, side if self._workload.ragged else ""))
        if isinstance(processor, EncoderDecoderProcessor):
            self._feed[DECODER_IDS] = np.full((batch, 1), processor.rules.start)
        self._generating: list[tuple[float, float]] = []  # seconds to the first token, and for each later one
        self.time()

    def time(self) -> float:
        if not isinstance(self._run, Generator):
            return timed(lambda: self._run(self._feed))
        first, each = time_generating(self._run, self._feed, self._workload.new_tokens)
        self._generating.append((first, each))
        return first + each * (self._workload.new_tokens - 1)

    def timing(self, batch: int, length: int | None, seconds: Sequence[float], baseline: Sequence[float]) -> Timing:
        low, median, high, p95 = map(float, np.percentile(seconds, [25, 50, 75, 95]))
        first, each = map(float, np.median(self._generating, axis=0)) if self._generating else (None, None)
        return Timing(
            model=self._model.name,
            threads=self._threads,
            batch_size=batch,
            length=length,
            median_ms=median * 1e3,
            p95_ms=p95 * 1e3,
            spread=(high - low) / median,
            samples_per_second=batch / median,
            speedup=float(np.median(baseline)) / median,
            peak_memory=peak_memory(),
            size=self._model.size,
            first_token_ms=first and 1e3 * first,
            tokens_per_second=each and batch / each,
        )
