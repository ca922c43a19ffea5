"""One model's files side by side, on real samples."""

from __future__ import annotations

import functools
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import onnxpress
from benchmarks.limit import int8_rate, operations
from benchmarks.peers import peer_files
from benchmarks.results import OURS, PYTORCH, Heat, Race
from onnxpress.measure.checks import decibels
from onnxpress.measure.session import Session
from onnxpress.measure.timing import timed
from onnxpress.pipeline.sampling import choose_samples, split_samples
from onnxpress.pipeline.trials import original_runner
from onnxpress.samples.sample import Sample
from onnxpress.sources.opening import open_source
from onnxpress.sources.source import SourceRequest
from onnxpress.sources.tracing.runner import use_threads
from onnxpress.tasks.encoding.text import TextEncoder
from onnxpress.tasks.frontend import Frontend, Runner
from onnxpress.tasks.scoring import unit
from onnxpress.tasks.task import Tensors

_BATCH, _PADDED_LENGTH = 32, 128
_LONGEST = 64  # tokens; one paragraph among sentences would make padding removal look better than it usually is


def race(model: str, data: Path | None, work: Path, thread_counts: Sequence[int], rounds: int) -> Race:
    print(f"Racing {model}...", file=sys.stderr)
    folder = work / model.replace("/", "--")
    source = open_source(SourceRequest(model))
    frontend, original = source.frontend, original_runner(source, None, Session)
    samples = split_samples(frontend, source.inputs, choose_samples(frontend, source.inputs, data, None, None)).held_out
    ours = folder / "bundle/onnx/model_quantized.onnx"
    if not ours.exists():
        onnxpress.build(model, folder / "bundle", data=data)
    paths = {**peer_files(model, source, next(frontend.batches(samples, 3)).feed, folder), OURS: ours}
    workloads = _workloads(frontend, samples, short_only=data is None)
    needed = {name: operations(ours, feeds, folder) for name, feeds in workloads.items()}

    heats, rates = [], {threads: int8_rate(threads) for threads in thread_counts}
    for threads in thread_counts:
        use_threads(threads)
        runners: dict[str, Runner] = {name: Session(path, threads=threads) for name, path in paths.items()}
        for name, feeds in workloads.items():
            count = sum(len(next(iter(feed.values()))) for feed in feeds)
            # PyTorch goes apart: its idle threads spin for a while, and would slow whichever file came next.
            seconds = _fastest(runners, feeds, rounds) | _fastest({PYTORCH: original}, feeds, max(rounds - 1, 1))
            times = {contestant: 1e3 * total / count for contestant, total in seconds.items()}
            heats.append(Heat(name, threads, times, 1e3 * needed[name] / rates[threads] / count))

    def answers(run: Runner) -> list[np.ndarray]:
        values = [answer.values for answer in frontend.answers(run, samples)]
        return list(map(unit, values)) if frontend.task.measure == "cosine" else values

    expected = answers(original)
    db = {name: decibels(expected, answers(Session(path))) for name, path in paths.items()}
    return Race(model, heats, db, {name: path.stat().st_size / 1e6 for name, path in paths.items()}, rates)


def _workloads(frontend: Frontend, samples: Sequence[Sample], short_only: bool) -> dict[str, list[Tensors]]:
    encoder = frontend.encoder
    if not isinstance(encoder, TextEncoder):
        few = samples[:4]
        return {
            "single": [batch.feed for batch in frontend.batches(few[:2], 1)],
            "batch": [next(frontend.batches(few)).feed],
        }
    rows = [encoder.tokenize(s.text or "", s.text_pair if frontend.task.takes_pairs else None) for s in samples]
    rows = [row for row in rows if not short_only or len(row) <= _LONGEST][: 2 * _BATCH]

    def batched(rows: Sequence[object], size: int) -> list[Tensors]:
        return [encoder.pad(rows[start : start + size]) for start in range(0, len(rows), size)]

    def padded(feed: Tensors) -> Tensors:
        widths = ((0, 0), (0, max(_PADDED_LENGTH - feed["input_ids"].shape[1], 0)))
        return {
            name: np.pad(array, widths, constant_values=encoder.settings.pad_id * (name == "input_ids"))
            for name, array in feed.items()
        }

    return {
        "single": batched(rows[:16], 1),
        "batch": batched(rows, _BATCH),
        "sorted": batched(sorted(rows, key=len), _BATCH // 2),
        "padded": [padded(feed) for feed in batched(rows[:4], 1)],
    }


def _fastest(runners: dict[str, Runner], feeds: Sequence[Tensors], rounds: int) -> dict[str, float]:
    """The contestants take turns, and each call's fastest time counts."""
    times = [
        [[timed(functools.partial(run, feed)) for feed in feeds] for run in runners.values()] for _ in range(rounds)
    ]
    return dict(zip(runners, np.min(times, axis=0).sum(axis=1).tolist(), strict=True))
