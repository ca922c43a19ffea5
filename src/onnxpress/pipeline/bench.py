"""`bench`: time models side by side. Each runs in a process of its own, so that its memory is its own."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import os
from collections.abc import Iterable
from typing import Any

import numpy as np

from onnxpress.errors import OnnxpressError
from onnxpress.measure.timing import take_turns
from onnxpress.measure.workers import Worker, WorkerDiedError, in_own_process
from onnxpress.pipeline.arguments import Names, PathLike, as_names, check_range
from onnxpress.pipeline.contestant import Contestant
from onnxpress.pipeline.module_arguments import DynamicAxes, Init, as_module, as_named, refuse_idle_options
from onnxpress.pipeline.subjects import bundle_files, bundle_of, like_bundle
from onnxpress.progress import Progress, silent
from onnxpress.results import BenchResult, Timing
from onnxpress.sources.source import SourceRequest

_MIN_ROUNDS = 5


def bench(
    models: PathLike | Iterable[PathLike],
    *,
    batch_sizes: Iterable[int] = (1, 8),
    lengths: Iterable[int] = (32, 128),
    threads: Iterable[int] = (1,),
    new_tokens: int = 32,
    ragged: bool = False,
    seconds: float = 2.0,
    task: str | None = None,
    providers: Names = (),
    init: Init | None = None,
    weights: PathLike | None = None,
    tokenizer: object = None,
    preprocessor: object = None,
    example_inputs: object = None,
    dynamic_axes: DynamicAxes | None = None,
    output_names: Names | None = None,
    trust_remote_code: bool = False,
    allow_pickle: bool = False,
    progress: Progress = silent,
) -> BenchResult:
    """Time bundles, ONNX files and checkpoints (in PyTorch) on made-up inputs, for `seconds` at each shape.

    With `ragged`, rows have random lengths and are padded. Speed-ups are over the first model. One that generates
    is given a prompt of each length, and writes `new_tokens`.
    """
    named = as_named(models)
    names = [file for model in named for file in bundle_files(os.fspath(model))]
    sizes, lengths, threads = sorted(set(batch_sizes)), sorted(set(lengths)), sorted(set(threads))
    for flag, numbers, most in (
        ("--batch-sizes", sizes, 4096),
        ("--lengths", lengths, 65536),
        ("--threads", threads, 1024),
    ):
        for number in numbers or [0]:
            check_range(number, flag, 1, most)
    check_range(new_tokens, "--new-tokens", 2, 65536)
    check_range(seconds, "--seconds", 0, 3600)
    if not names:
        raise OnnxpressError("There is no model to time. Name a bundle, an .onnx file or a checkpoint.")
    _, module = as_module(names[0], init, weights, tokenizer, preprocessor, example_inputs, dynamic_axes, output_names)
    refuse_idle_options(module, names)
    request = SourceRequest("", task, trust_remote_code=trust_remote_code, allow_pickle=allow_pickle, module=module)
    bundle = next(filter(None, map(bundle_of, names)), None)
    timings: list[Timing] = []
    notes: list[str] = []
    for count in threads:
        progress("Loading the models", None)
        with contextlib.ExitStack() as stack:
            workers = [_Entry(name, stack.enter_context(in_own_process(Contestant))) for name in names]
            facts = [
                worker.ask(
                    "open",
                    like_bundle(dataclasses.replace(request, model=worker.name), bundle),
                    as_names(providers),
                    count,
                )
                for worker in workers
            ]
            notes += [fact["warning"] for fact in facts if fact["warning"]]
            if len({fact["generates"] for fact in facts}) > 1:
                other = next(fact["name"] for fact in facts if not fact["generates"])
                raise OnnxpressError(
                    f"{other} would be called once, and the others would generate, so their times cannot be compared. "
                    "Name only bundles and checkpoints that generate."
                )
            has_length = any(fact["has_length"] for fact in facts)
            cases = list(itertools.product(sizes, lengths if has_length else lengths[:1]))
            for index, (size, length) in enumerate(cases):
                progress(f"Timing on {count} thread{'s' * (count > 1)}", index / len(cases))
                try:
                    for worker in workers:
                        worker.ask("prepare", size, length, ragged, new_tokens)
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
                            *worker.ask("generating_rates"),
                        )
                    )
    if not timings:
        raise OnnxpressError(f"No shape could be timed; choose other --batch-sizes or --lengths. {notes[-1]}")
    return BenchResult(tuple(timings), tuple(dict.fromkeys(notes)))


class _Entry:
    """One model's process."""

    def __init__(self, name: str, process: Worker) -> None:
        self.name, self._process = name, process

    def ask(self, method: str, *arguments: object) -> Any:
        try:
            return self._process.ask(method, *arguments)
        except WorkerDiedError:
            raise OnnxpressError(
                f"The process that ran {self.name} died, perhaps for want of memory. Try smaller shapes."
            ) from None
