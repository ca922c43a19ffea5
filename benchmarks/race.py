"""One model's files side by side, on real samples."""

from __future__ import annotations

import functools
import sys
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

import onnxpress
from benchmarks.ctranslate2_peer import CTranslate2Session, ctranslate2_folder
from benchmarks.limit import int8_rate, operations
from benchmarks.openvino_peer import OpenVinoSession, openvino_files
from benchmarks.peers import peer_files, torch_module
from benchmarks.results import CTRANSLATE2, OUR_FILE, OURS, PYTORCH, Heat, Race
from onnxpress.evaluation.sampling import choose_samples, split_samples
from onnxpress.evaluation.timing import timed
from onnxpress.export.opening import open_source
from onnxpress.export.source import SourceOptions
from onnxpress.export.tracing.runner import use_threads
from onnxpress.runtime.processors.processor import Processor
from onnxpress.runtime.processors.text import TextProcessor
from onnxpress.runtime.sample import Sample
from onnxpress.runtime.session import Session
from onnxpress.runtime.tensors import Runner, Tensors, sqnr
from onnxpress.runtime.vectors import unit

_BATCH, _PADDED_LENGTH = 32, 128
_SPIN_SECONDS = 0.3
_LONGEST = 64  # tokens; one paragraph among sentences would make padding removal look better than it usually is


def race(model: str, data: Path | None, work: Path, thread_counts: Sequence[int], rounds: int) -> Race:
    print(f"Racing {model}...", file=sys.stderr)
    folder = work / model.replace("/", "--")
    source = open_source(SourceOptions(model))
    processor, original = source.processor, source.run
    split = split_samples(processor, source.inputs, choose_samples(processor, source.inputs, data, None, None))
    samples, module = split.test, torch_module(model, source)
    ours = folder / "bundle/onnx/model_quantized.onnx"
    if not ours.exists():
        onnxpress.build(model, folder / "bundle", data=data)
    feeds = [
        {spec.name: batch.feed[spec.name] for spec in source.inputs}
        for batch in processor.batches(split.calibration, 1)
    ]
    paths = peer_files(module, source, next(processor.batches(samples, 3)).feed, folder)
    paths |= {**openvino_files(module, feeds, folder), OUR_FILE: ours, OURS: folder / "bundle"}
    converted = ctranslate2_folder(model, module, folder)
    workloads = _workloads(processor, samples, short_only=data is None)
    needed = {name: operations(ours, feeds, folder) for name, feeds in workloads.items()}

    heats, rates = [], {threads: int8_rate(threads) for threads in thread_counts}
    for threads in thread_counts:
        use_threads(threads)
        runners = {name: _open(path, threads) for name, path in paths.items()}
        # These go apart: their idle threads spin for a while, and would take a core from whichever came next.
        spinning = {PYTORCH: original} | ({CTRANSLATE2: CTranslate2Session(converted, threads)} if converted else {})
        for name, feeds in workloads.items():
            count = sum(len(next(iter(feed.values()))) for feed in feeds)
            seconds = _fastest(runners, feeds, rounds)
            for contestant, run in spinning.items():
                seconds |= _fastest({contestant: run}, feeds, rounds)
                time.sleep(_SPIN_SECONDS)
            times = {contestant: 1e3 * total / count for contestant, total in seconds.items()}
            heats.append(Heat(name, threads, times, 1e3 * needed[name] / rates[threads] / count))

    def answers(run: Runner) -> list[np.ndarray]:
        values = [answer.values for answer in processor.answers(run, samples)]
        return list(map(unit, values)) if processor.task.metric.name == "cosine" else values

    expected = answers(original)
    db = {name: sqnr(expected, answers(_open(path, 1))) for name, path in paths.items()}
    weights = {name: path.with_suffix(".bin") if path.suffix == ".xml" else path for name, path in paths.items()}
    sizes = {name: path.stat().st_size for name, path in weights.items()}
    sizes[OURS] = sum(file.stat().st_size for file in ours.parent.iterdir())
    return Race(model, heats, db, {name: size / 1e6 for name, size in sizes.items()}, rates)


def _open(path: Path, threads: int) -> Runner:
    if path.is_dir():
        return onnxpress.load(path, threads=threads).forward
    return OpenVinoSession(path, threads) if path.suffix == ".xml" else Session(path, threads=threads)


def _workloads(processor: Processor, samples: Sequence[Sample], short_only: bool) -> dict[str, list[Tensors]]:
    if not isinstance(processor, TextProcessor):
        few = samples[:4]
        return {
            "single": [batch.feed for batch in processor.batches(few[:2], 1)],
            "batch": [next(processor.batches(few)).feed],
        }
    rows = list(map(processor.tokenize, samples))
    rows = [row for row in rows if not short_only or len(row) <= _LONGEST][: 2 * _BATCH]

    def batched(rows: Sequence[object], size: int) -> list[Tensors]:
        return [processor.tokenizer.pad(rows[start : start + size]) for start in range(0, len(rows), size)]

    def padded(feed: Tensors) -> Tensors:
        widths = ((0, 0), (0, max(_PADDED_LENGTH - feed["input_ids"].shape[1], 0)))
        return {
            name: np.pad(array, widths, constant_values=processor.text_settings.pad_id * (name == "input_ids"))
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
