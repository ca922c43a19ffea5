"""Race ONNX files of one text model in Chromium, on wasm: `python -m benchmarks.browser --help`."""

from __future__ import annotations

import argparse
import contextlib
import sys
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from huggingface_hub import hf_hub_download

import onnxpress
from onnxpress.evaluation.checks import only_outputs
from onnxpress.evaluation.sampling import choose_samples
from onnxpress.export.opening import open_source
from onnxpress.export.source import SourceOptions
from onnxpress.graph.locations import data_files
from onnxpress.runtime.tensors import Runner, Tensors, sqnr
from onnxpress.runtime.vectors import unit
from onnxpress.web.harness import open_harness
from onnxpress.web.session import BrowserSession

_SINGLES, _BATCH, _SAMPLES = 16, 32, 64


def race(model: str, files: dict[str, Path], data: Path | None, threads: int, rounds: int) -> list[str]:
    """A Markdown table. Speed-ups are over the first of `files`."""
    source = open_source(SourceOptions(model))
    processor = source.processor
    samples = choose_samples(processor, source.inputs, data, None, _SAMPLES).samples
    rows = list(map(processor.tokenize, samples))
    singles = [processor.tokenizer.pad([row]) for row in rows[:_SINGLES]]
    batches = [
        processor.tokenizer.pad(rows[start : start + _BATCH]) for start in range(0, len(rows) - _BATCH + 1, _BATCH)
    ]

    with open_harness() as harness, contextlib.ExitStack() as stack:
        sessions = [
            stack.enter_context(contextlib.closing(BrowserSession(harness, path, threads=threads)))
            for path in files.values()
        ]
        shared = set(source.outputs).intersection(*(session.outputs for session in sessions))

        def answers(run: Runner) -> list[np.ndarray]:
            values = [answer.values for answer in processor.answers(only_outputs(run, shared), samples)]
            return list(map(unit, values)) if processor.task.metric.name == "cosine" else values

        expected = answers(source.run)
        dbs = [sqnr(expected, answers(session)) for session in sessions]
        one, many = _fastest(sessions, singles, rounds, 3), _fastest(sessions, batches, rounds, 1)
        lines = [f"Chromium {harness.version}, wasm, threads: {threads}", ""]

    lines += [f"| file | size | fidelity | one text | a batch of {_BATCH} |", "|---|---:|---:|---:|---:|"]
    for (name, path), db, single, batch in zip(files.items(), dbs, one, many, strict=True):
        size = sum(file.stat().st_size for file in (path, *data_files(path)))
        times = f"{single:.2f} ms, {one[0] / single:.2f}x | {batch:.0f} ms, {many[0] / batch:.2f}x"
        lines.append(f"| {name} | {size / 1e6:.1f} MB | {db:.1f} dB | {times} |")
    return lines


def _fastest(sessions: Sequence[BrowserSession], feeds: Sequence[Tensors], rounds: int, repeats: int) -> list[float]:
    """Milliseconds a call. The contestants take turns, and each feed's fastest time counts."""
    times = [[[min(session.time(feed, repeats)) for session in sessions] for feed in feeds] for _ in range(rounds)]
    return np.min(times, axis=0).mean(axis=0).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.browser", description=__doc__.partition(":")[0])
    parser.add_argument("files", nargs="*", type=Path, help="ONNX files; by default, a new web build of the model")
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2", help="the original, for PyTorch")
    parser.add_argument("--peer", default="Xenova/all-MiniLM-L6-v2", help="a Hub repository with an int8 file")
    parser.add_argument("--data", type=Path, help="texts to race on; the build does not see them")
    parser.add_argument("--work", type=Path, default=Path("out/benchmarks"), help="where the build is kept")
    parser.add_argument("--threads", type=int, default=1, help="a page without cross-origin isolation gets 1")
    parser.add_argument("--rounds", type=int, default=7)
    arguments = parser.parse_args()

    files = {arguments.peer: Path(hf_hub_download(arguments.peer, "onnx/model_quantized.onnx"))}
    files |= {str(path): path for path in arguments.files}
    if not arguments.files:
        bundle = arguments.work / arguments.model.replace("/", "--") / "web"
        files["onnxpress"] = bundle / "onnx/model_quantized.onnx"
        if not files["onnxpress"].exists():
            print(f"Building {arguments.model}...", file=sys.stderr)
            onnxpress.build(arguments.model, bundle, target="web")
    print("\n".join(race(arguments.model, files, arguments.data, arguments.threads, arguments.rounds)))


if __name__ == "__main__":
    main()
