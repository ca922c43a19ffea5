"""Time several models at each input shape, for one thread count."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxpress.errors import OnnxpressError
from onnxpress.evaluation.timing import take_turns
from onnxpress.export.source import SourceOptions
from onnxpress.pipeline.bench_worker import BenchWorker, Facts
from onnxpress.progress import Progress
from onnxpress.results import BenchResult, Timing
from onnxpress.runtime.workers import Worker, WorkerDiedError, in_own_process

_MIN_ROUNDS = 5


@dataclass(frozen=True)
class Workload:
    """What every model is timed on."""

    batch_sizes: Sequence[int]
    lengths: Sequence[int]
    ragged: bool
    new_tokens: int
    seconds: float
    providers: tuple[str, ...]


def benchmark(models: Sequence[SourceOptions], workload: Workload, threads: int, progress: Progress) -> BenchResult:
    progress("Loading the models", None)
    with contextlib.ExitStack() as stack:
        processes = [stack.enter_context(in_own_process(BenchWorker)) for _ in models]
        entries = [_Entry(*pair, workload.providers, threads) for pair in zip(models, processes, strict=True)]
        _refuse_unlike([entry.facts for entry in entries])
        has_length = any(entry.facts.has_length for entry in entries)
        shapes = list(itertools.product(workload.batch_sizes, workload.lengths if has_length else workload.lengths[:1]))

        timings, notes = list[Timing](), [entry.facts.warning for entry in entries if entry.facts.warning]
        for index, (size, length) in enumerate(shapes):
            progress(f"Timing on {threads} thread{'s' * (threads > 1)}", index / len(shapes))
            try:
                for entry in entries:
                    entry.ask("prepare", size, length, workload.ragged, workload.new_tokens)
            except OnnxpressError as error:
                notes.append(f"Skipped {size} x {length}: {error}")
                continue
            times = take_turns(
                [functools.partial(entry.ask, "time") for entry in entries], workload.seconds, _MIN_ROUNDS
            )
            timings += [
                entry.timing(size, length if has_length else None, own, times[0])
                for entry, own in zip(entries, times, strict=True)
            ]
    return BenchResult(tuple(timings), tuple(notes))


def _refuse_unlike(models: Sequence[Facts]) -> None:
    if len({model.generates for model in models}) > 1:
        other = next(model.name for model in models if not model.generates)
        raise OnnxpressError(
            f"{other} would be called once, and the others would generate, so their times cannot be compared. "
            "Name only bundles and checkpoints that generate."
        )


class _Entry:
    """The parent process's handle on one model in a worker process."""

    def __init__(self, request: SourceOptions, process: Worker, providers: tuple[str, ...], threads: int) -> None:
        self._name, self._process, self._threads = request.model, process, threads
        self.facts: Facts = self.ask("open", request, providers, threads)

    def ask(self, method: str, *arguments: object) -> Any:
        try:
            return self._process.ask(method, *arguments)
        except WorkerDiedError:
            raise OnnxpressError(
                f"The process that ran {self._name} died, perhaps for want of memory. Try smaller shapes."
            ) from None

    def timing(self, size: int, length: int | None, seconds: Sequence[float], baseline: Sequence[float]) -> Timing:
        low, median, high, p95 = map(float, np.percentile(seconds, [25, 50, 75, 95]))
        first_token_ms, tokens_per_second = self.ask("generating_rates")
        return Timing(
            model=self.facts.name,
            threads=self._threads,
            batch_size=size,
            length=length,
            median_ms=median * 1e3,
            p95_ms=p95 * 1e3,
            spread=(high - low) / median,
            samples_per_second=size / median,
            speedup=float(np.median(baseline)) / median,
            peak_memory=self.ask("peak_memory"),
            size=self.facts.size,
            first_token_ms=first_token_ms,
            tokens_per_second=tokens_per_second,
        )
