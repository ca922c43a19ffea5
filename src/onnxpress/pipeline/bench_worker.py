"""Load and time one model for `bench`, inside a worker process."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onnxpress.errors import OnnxpressError
from onnxpress.evaluation.dummy_inputs import Case, has_length, make_feed
from onnxpress.evaluation.timing import peak_memory, time_generating, timed
from onnxpress.export.source import SourceOptions
from onnxpress.pipeline.loaded_models import load_any
from onnxpress.runtime.generation.decoder import Generator
from onnxpress.runtime.generation.ports import DECODER_IDS
from onnxpress.runtime.processors.generation import DecoderProcessor, EncoderDecoderProcessor


@dataclass(frozen=True)
class Facts:
    name: str
    size: int
    generates: bool
    has_length: bool
    warning: str  # names the nodes that the execution provider leaves to the CPU


class BenchWorker:
    def open(self, request: SourceOptions, providers: tuple[str, ...], threads: int) -> Facts:
        self._model = load_any(request)
        self._run = self._model.open(providers, threads)
        model, generates = self._model, isinstance(self._run, Generator)
        return Facts(model.name, model.size, generates, has_length(model.inputs), getattr(self._run, "warning", ""))

    def prepare(self, batch: int, length: int, ragged: bool, new_tokens: int) -> None:
        for spec in self._model.inputs:
            asked = (batch, length) if spec.name == "input_ids" else (batch,) * (len(spec.shape) > 1)
            if any(
                isinstance(fixed, int) and fixed != wanted for fixed, wanted in zip(spec.shape, asked, strict=False)
            ):
                raise OnnxpressError(f"{self._model.name} takes only {spec.name} of shape {list(spec.shape)}.")
        processor, self._batch, self._new_tokens = self._model.processor, batch, new_tokens
        side = "left" if isinstance(processor, DecoderProcessor) else "right"
        self._feed = make_feed(self._model.inputs, Case(batch, length, side if ragged else ""))
        if isinstance(processor, EncoderDecoderProcessor):
            self._feed[DECODER_IDS] = np.full((batch, 1), processor.rules.start)
        self._generating: list[tuple[float, float]] = []
        self.time()

    def time(self) -> float:
        if not isinstance(self._run, Generator):
            return timed(lambda: self._run(self._feed))
        first, each = time_generating(self._run, self._feed, self._new_tokens)
        self._generating.append((first, each))
        return first + each * (self._new_tokens - 1)

    def generating_rates(self) -> tuple[float | None, float | None]:
        """Return the milliseconds to the first token and the tokens per second after it, if the model generates."""
        if not self._generating:
            return None, None
        first, each = map(float, np.median(self._generating, axis=0))
        return 1e3 * first, self._batch / each

    def peak_memory(self) -> int:
        return peak_memory()
