"""A convolutional network in fp32, in our int8, and from ONNX Runtime's `quantize_static`.

python -m benchmarks.convolutions microsoft/resnet-50 --tune tune.jsonl --test test.jsonl --work out/race
"""

from __future__ import annotations

import argparse
import functools
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path

import numpy as np

import onnxpress
from onnxpress.evaluation.fidelity import Reference
from onnxpress.evaluation.sampling import choose_samples
from onnxpress.export.opening import open_source
from onnxpress.export.source import SourceOptions
from onnxpress.runtime.session import Session
from onnxpress.runtime.tensors import Tensors

_MOST_SAMPLES, _BATCH = 1000, 8
# The first two keep its default, int8 activations. ONNX Runtime advises the last for x86 without VNNI.
_PEERS = (("QInt8", False), ("QInt8", True), ("QUInt8", False), ("QUInt8", True))


class _Reader:
    def __init__(self, feeds: Iterable[Tensors]) -> None:
        self._feeds = iter(feeds)

    def get_next(self) -> Tensors | None:
        return next(self._feeds, None)


def peer_files(fp32: Path, feeds: Sequence[Tensors], folder: Path) -> dict[str, Path]:
    """They start from our fp32 file, which has batch norm folded as their own preprocessing would."""
    from onnxruntime import quantization  # after onnxpress, which turns the telemetry off

    paths = {}
    for activations, reduced in _PEERS:
        path = folder / f"static-{activations}-{7 if reduced else 8}-bits.onnx"
        if not path.exists():
            kind = quantization.QuantType[activations]
            quantization.quantize_static(
                fp32, path, _Reader(feeds), per_channel=True, reduce_range=reduced, activation_type=kind
            )
        paths[f"quantize_static, {activations}{', reduce_range' * reduced}"] = path
    return paths


def milliseconds(sessions: Sequence[Session], feed: Tensors, rounds: int, threads: int) -> list[float]:
    """For each image. The contestants take turns, and each one's fastest call counts."""
    clock = time.process_time if threads == 1 else time.perf_counter

    def once(session: Session) -> float:
        start = clock()
        session(feed)
        return clock() - start

    seconds = np.min([[once(session) for session in sessions] for _ in range(rounds)], axis=0)
    return (1e3 * seconds / len(next(iter(feed.values())))).tolist()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("--tune", type=Path, required=True, help="samples to calibrate on")
    parser.add_argument("--test", type=Path, required=True, help="other samples, to judge on")
    parser.add_argument("--work", type=Path, required=True, help="a folder for the files, which later runs reuse")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--rounds", type=int, default=20)
    options = parser.parse_args()

    folder = options.work / options.model.strip("/").replace("/", "--")
    fp32, ours = folder / "bundle/onnx/model.onnx", folder / "bundle/onnx/model_quantized.onnx"
    if not ours.exists():
        built = onnxpress.build(options.model, folder / "bundle", data=options.tune, precision=["fp32", "int8"])
        print(*built.files[1].notes, sep="\n", file=sys.stderr)
    source = open_source(SourceOptions(options.model))
    processor = source.processor
    draw = functools.partial(choose_samples, processor, source.inputs, columns=None, limit=_MOST_SAMPLES)
    tune, test = draw(options.tune).samples, draw(options.test).samples
    peers = peer_files(fp32, [batch.feed for batch in processor.batches(tune, 1)], folder)
    paths = {"fp32": fp32, "onnxpress": ours, **peers}

    judge = Reference.of(source.run, processor, test)
    sessions = [Session(path, threads=options.threads) for path in paths.values()]
    single, batch = (
        milliseconds(
            sessions, next(processor.batches(test, size)).feed, max(options.rounds // size, 3), options.threads
        )
        for size in (1, _BATCH)
    )
    print(f"| File | MB | Agreement, of {len(test)} | dB | ms, one image | ms an image, batch of {_BATCH} |")
    print("|---|---:|---:|---:|---:|---:|")
    for (name, path), session, alone, together in zip(paths.items(), sessions, single, batch, strict=True):
        fidelity = judge.fidelity(judge.answers(session), 0)
        size = path.stat().st_size / 1e6
        print(f"| {name} | {size:.1f} | {fidelity.agreement:.3f} | {fidelity.db:.1f} | {alone:.1f} | {together:.1f} |")


if __name__ == "__main__":
    main()
