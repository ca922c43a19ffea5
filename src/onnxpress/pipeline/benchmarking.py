"""Time several models at each input shape, for one thread count."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Sequence
from typing import Any

from onnxpress.errors import OnnxpressError
from onnxpress.evaluation.timing import take_turns
from onnxpress.export.source import SourceOptions
from onnxpress.pipeline.bench_worker import BenchWorker, Facts, Workload
from onnxpress.progress import Progress
from onnxpress.results import BenchResult, Timing
from onnxpress.runtime.workers import Worker, WorkerDiedError, in_own_process

_MIN_ROUNDS = 5


def benchmark(models: Sequence[SourceOptions], workload: Workload, threads: int, progress: Progress) -> BenchResult:
    progress("Loading the models", None)
    with contextlib.ExitStack() as stack:
        asks = [functools.partial(_ask, own.model, stack.enter_context(in_own_process(BenchWorker))) for own in models]
        facts: list[Facts] = [ask("open", own, workload, threads) for ask, own in zip(asks, models, strict=True)]
        _refuse_unlike(facts)
        has_length = any(own.has_length for own in facts)
        shapes = list(itertools.product(workload.batch_sizes, workload.lengths if has_length else workload.lengths[:1]))

        timings, notes = list[Timing](), [own.warning for own in facts if own.warning]
        for index, (size, length) in enumerate(shapes):
            progress(f"Timing on {threads} thread{'s' * (threads > 1)}", index / len(shapes))
            try:
                for ask in asks:
                    ask("prepare", size, length)
            except OnnxpressError as error:
                notes.append(f"Skipped {size} x {length}: {error}")
                continue
            times = take_turns([functools.partial(ask, "time") for ask in asks], workload.seconds, _MIN_ROUNDS)
            for ask, seconds in zip(asks, times, strict=True):
                timings.append(ask("timing", size, length if has_length else None, seconds, times[0]))
    return BenchResult(tuple(timings), tuple(notes))


def _refuse_unlike(models: Sequence[Facts]) -> None:
    if len({model.generates for model in models}) > 1:
        other = next(model.name for model in models if not model.generates)
        raise OnnxpressError(
            f"{other} would be called once, and the others would generate, so their times cannot be compared. "
            "Name only bundles and checkpoints that generate."
        )


def _ask(name: str, process: Worker, method: str, *arguments: object) -> Any:
    """Call a method of the `BenchWorker` that holds the model `name`."""
    try:
        return process.ask(method, *arguments)
    except WorkerDiedError as death:
        ended = f"crashed ({death.crash})" if death.crash else "died, perhaps for want of memory"
        raise OnnxpressError(f"The process that ran {name} {ended}. Try smaller shapes.") from None
