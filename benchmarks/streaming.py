"""Time and peak memory of quantizing a model that is too large for one protobuf."""

from __future__ import annotations

import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx_ir as ir
import psutil

from benchmarks.results import Pass
from onnxpress.graph.edit import Builder
from onnxpress.graph.tensors import Chunked
from onnxpress.graph.writing import draft, write
from onnxpress.runtime.tensors import Array

_WORDS, _WIDTH, _INNER = 128_000, 2048, 8192
_COPY = "import shutil, sys; shutil.copyfile(sys.argv[1] + '_data', sys.argv[2])"
_PEER = "import sys, onnxruntime.quantization as q; q.quantize_dynamic(*sys.argv[1:], use_external_data_format=True)"


class _Noise(Chunked):
    def _tile(self, rows: slice, columns: slice) -> Array:
        shape = (rows.stop - rows.start, columns.stop - columns.start)
        return np.random.default_rng(rows.start).standard_normal(shape, np.float32) / 50


def measure(work: Path, gigabytes: float) -> list[Pass]:
    model, out = work / f"large-{gigabytes:g}" / "model.onnx", work / "streamed"
    if not model.exists():
        _write_model(model, gigabytes)
    files = [str(model), str(out / "model.onnx")]
    commands = {"copying the file": ["-c", _COPY, *files], "quantize_dynamic": ["-c", _PEER, *files]}
    for precision in ("int8", "int8-weights", "int4", "fp16"):
        commands[f"onnxpress {precision}"] = ["-m", "onnxpress", "quantize", *files, "--precision", precision]
    return [_run(name, [sys.executable, *words], out) for name, words in commands.items()]


def _write_model(path: Path, gigabytes: float) -> None:
    """A table of 1 GB, and feed-forward layers until the size is reached."""
    ids = ir.val("input_ids", ir.DataType.INT64, ["batch_size", "sequence_length"])
    model = ir.Model(ir.Graph([ids], [], nodes=[], opset_imports={"": 21}, name="large"), ir_version=10)
    build = Builder(model)

    def weight(*shape: int) -> ir.Value:
        return build.weight("weight", _Noise(ir.DataType.FLOAT, shape))

    hidden = build.op("Gather", weight(_WORDS, _WIDTH), ids)
    for _ in range(max(1, round((gigabytes * 1e9 / 4 - _WORDS * _WIDTH) / (2 * _WIDTH * _INNER)))):
        inner = build.op("Relu", build.op("MatMul", hidden, weight(_WIDTH, _INNER)))
        hidden = build.op("Add", hidden, build.op("MatMul", inner, weight(_INNER, _WIDTH)))
    hidden.dtype = ir.DataType.FLOAT
    model.graph.outputs.append(hidden)
    write(draft(model, path, external_data=True))


def _run(name: str, command: list[str], out: Path) -> Pass:
    out.mkdir()
    began, peak = time.perf_counter(), 0
    with psutil.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL) as process:
        while process.poll() is None:
            peak = max(peak, process.memory_info().rss)
            time.sleep(0.02)
    seconds, written = time.perf_counter() - began, sum(file.stat().st_size for file in out.iterdir())
    shutil.rmtree(out)
    if process.returncode:
        raise SystemExit(f"{name} ended with status {process.returncode}. Is there enough memory? See --gigabytes.")
    return Pass(name, seconds, peak, written)
