"""`bench`: time models side by side. Each runs in a process of its own, so that its memory is its own."""

from __future__ import annotations

import contextlib
import functools
import itertools
import json
import os
import subprocess
import sys
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from onnxpress.errors import OnnxpressError
from onnxpress.measure.timing import take_turns
from onnxpress.pipeline.arguments import Names, PathLike, as_names, check_range
from onnxpress.pipeline.subjects import bundle_files
from onnxpress.progress import Progress, silent
from onnxpress.results import BenchResult, Timing

_MIN_ROUNDS = 5


def bench(
    models: PathLike | Iterable[PathLike],
    *,
    batch_sizes: Iterable[int] = (1, 8),
    lengths: Iterable[int] = (32, 128),
    threads: Iterable[int] = (1,),
    ragged: bool = False,
    seconds: float = 2.0,
    task: str | None = None,
    providers: Names = (),
    trust_remote_code: bool = False,
    allow_pickle: bool = False,
    progress: Progress = silent,
) -> BenchResult:
    """Time bundles, ONNX files and checkpoints (in PyTorch) on made-up inputs, for `seconds` at each shape.

    With `ragged`, rows have random lengths and are padded. Speed-ups are over the first model.
    """
    named = [models] if isinstance(models, str | os.PathLike) else list(models)
    names = [file for model in named for file in bundle_files(os.fspath(model))]
    sizes, lengths, threads = sorted(set(batch_sizes)), sorted(set(lengths)), sorted(set(threads))
    for flag, numbers, most in (
        ("--batch-sizes", sizes, 4096),
        ("--lengths", lengths, 65536),
        ("--threads", threads, 1024),
    ):
        for number in numbers or [0]:
            check_range(number, flag, 1, most)
    check_range(seconds, "--seconds", 0, 3600)
    if not names:
        raise OnnxpressError("There is no model to time. Name a bundle, an .onnx file or a checkpoint.")
    timings: list[Timing] = []
    notes: list[str] = []
    for count in threads:
        progress("Loading the models", None)
        with contextlib.ExitStack() as stack:
            workers = [stack.enter_context(_started(name)) for name in names]
            opening = {"task": task, "trust_remote_code": trust_remote_code, "allow_pickle": allow_pickle}
            facts = [
                worker.ask("open", model=worker.name, providers=as_names(providers), threads=count, **opening)
                for worker in workers
            ]
            has_length = any(fact["has_length"] for fact in facts)
            cases = list(itertools.product(sizes, lengths if has_length else lengths[:1]))
            for index, (size, length) in enumerate(cases):
                progress(f"Timing on {count} thread{'s' * (count > 1)}", index / len(cases))
                try:
                    for worker in workers:
                        worker.ask("prepare", batch=size, length=length, ragged=ragged)
                except OnnxpressError as error:
                    notes.append(f"Skipped {size} x {length}: {error}")
                    continue
                times = take_turns([functools.partial(worker.ask, "time") for worker in workers], seconds, _MIN_ROUNDS)
                for worker, fact, own in zip(workers, facts, times, strict=True):
                    low, median, high, p95 = map(float, np.percentile(own, [25, 50, 75, 95]))
                    timings.append(
                        Timing(
                            *(fact["name"], count, size, length if has_length else None),
                            *(median * 1e3, p95 * 1e3, (high - low) / median, size / median),
                            *(float(np.median(times[0])) / median, worker.ask("peak_memory"), fact["size"]),
                        )
                    )
    if not timings:
        raise OnnxpressError(f"No shape could be timed; choose other --batch-sizes or --lengths. {notes[0]}")
    return BenchResult(tuple(timings), tuple(dict.fromkeys(notes)))


class _Worker:
    """The other end is bench_worker.py. Each line, either way, is one JSON message."""

    def __init__(self, name: str, process: subprocess.Popen[str]) -> None:
        self.name, self._process = name, process

    def ask(self, verb: str, **arguments: object) -> Any:
        assert self._process.stdin is not None and self._process.stdout is not None
        with contextlib.suppress(OSError):  # it has died, which the empty answer shows
            print(json.dumps([verb, arguments]), file=self._process.stdin, flush=True)
        line = self._process.stdout.readline()
        if not line:
            raise OnnxpressError(
                f"The process that ran {self.name} died, perhaps for want of memory. Try smaller shapes."
            )
        answer, error = json.loads(line)
        if error:
            raise OnnxpressError(error)
        return answer


@contextlib.contextmanager
def _started(name: str) -> Iterator[_Worker]:
    command = [sys.executable, "-P", "-m", "onnxpress.pipeline.bench_worker"]
    # Idle OpenMP threads would spin, and take the cores from the model whose turn it is.
    environment = {**os.environ, "GOMP_SPINCOUNT": "10000", "KMP_BLOCKTIME": "1"}
    pipe = subprocess.PIPE
    with subprocess.Popen(
        command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL, text=True, env=environment
    ) as process:
        try:
            yield _Worker(name, process)
        finally:
            process.kill()
