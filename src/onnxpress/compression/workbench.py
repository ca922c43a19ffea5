"""Run candidate graphs: write each to a scratch file, as it would be shipped, and open that."""

from __future__ import annotations

import dataclasses
import functools
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxpress.compression.finishing import finished
from onnxpress.compression.fusing.writing import why_not_fusable, write_fused
from onnxpress.graph.dtypes import fill_dtypes
from onnxpress.graph.edit import Builder
from onnxpress.graph.normalize import finish
from onnxpress.graph.parts import connect, drafts
from onnxpress.graph.ports import input_specs
from onnxpress.graph.writing import write
from onnxpress.precisions import FP32
from onnxpress.quantization.plan import Plan
from onnxpress.quantization.settings import Settings
from onnxpress.runtime.fused.kernels.compiler import why_unavailable
from onnxpress.runtime.generation.decoder import open_decoder, with_empty_cache
from onnxpress.runtime.sandbox import Sandbox
from onnxpress.runtime.tensors import Array, Runner, Tensors, TensorType
from onnxpress.targets import Target

# Inputs unlike the samples may go further, so a value counts as too large at a quarter of fp16's limit.
_SAFE_IN_HALF = float(np.finfo(np.float16).max) / 4


class Workbench:
    def __init__(self, scratch: Path, sandbox: Sandbox, target: Target, generates: bool = False) -> None:
        self._scratch, self._sandbox, self._generates = scratch, sandbox, generates
        self._float, self.clock = Settings(FP32, target), sandbox.processor_time

    def open(
        self, graph: ir.Model, settings: Settings | None = None, plan: Plan | None = None, threads: int | None = None
    ) -> Runner:
        """Open `graph` quantized by `plan`, or in fp32 by default. Unquantized parts stay fp32, never fp16."""
        settings = settings or self._float
        wide = dataclasses.replace(settings, precision=dataclasses.replace(settings.precision, half=False))
        return self._open(finished(graph, wide, plan)[0], self._generates, threads)

    def open_to_time(self, graph: ir.Model, settings: Settings, plan: Plan) -> Runner:
        """Open `graph` for timing: on one thread, and in the engine that `load` would choose."""
        if self._generates or why_not_fusable(graph, settings) or why_unavailable():
            return self.open(graph, settings, plan, threads=1)
        (part,) = drafts(finished(graph, settings, plan)[0], Path(tempfile.mkdtemp(dir=self._scratch)) / "model.onnx")
        write(part)
        write_fused(graph, settings, plan, part.files)
        return self._sandbox.open(part.path, threads=1, is_fused=True)

    def size(self, graph: ir.Model, settings: Settings, plan: Plan) -> int:
        return sum(part.size for part in drafts(finished(graph, settings, plan)[0], Path("model.onnx")))

    def watch(self, graph: ir.Model, names: Sequence[str], feeds: Iterable[Tensors]) -> Iterator[list[Array]]:
        """Run the float graph on each feed, and yield the intermediate values called `names`."""
        watched = graph.clone()
        connect(watched)
        build, values = Builder(watched), ir.convenience.create_value_mapping(watched.graph)
        fill_dtypes(watched)
        _only_outputs(watched, [build.op("Identity", values[name]) for name in names])
        for name, copy in zip(names, watched.graph.outputs, strict=True):
            copy.type = values[name].type or copy.type
        session = self._open_whole(finished(watched, self._float)[0])
        return (list(session(feed).values()) for feed in feeds)

    def overflows(self, lowered: ir.Model, feeds: Iterable[Tensors]) -> set[str]:
        """Name the values that come near fp16's limit. A mask's huge negatives do not count, as they get clamped."""
        watched = lowered.clone()
        connect(watched)
        fill_dtypes(watched)
        build, fp32 = Builder(watched), ir.TensorType(ir.DataType.FLOAT)
        values = [value for node in watched.graph for value in node.outputs if value.type == fp32 and value.uses()]
        names = [value.name or "" for value in values]
        unmasked = [build.op("Where", build.op("Less", value, -1e30), 0.0, value) for value in values]
        _only_outputs(watched, [build.op("ReduceMax", build.op("Abs", value), keepdims=0) for value in unmasked])
        finish(watched)
        session, largest = self._open_whole(watched), np.zeros(len(names))
        for feed in feeds:
            largest = np.fmax(largest, list(session(feed).values()))
        return {name for name, size in zip(names, largest, strict=True) if size > _SAFE_IN_HALF}

    def _open_whole(self, model: ir.Model) -> Runner:
        """Open `model` to run each feed in a single call, with no decoding loop, and return the graph's outputs."""
        run = self._open(model, steps=False)
        inputs = {spec.name: TensorType(spec.dtype, spec.shape) for spec in input_specs(model)}
        return (lambda feed: run(with_empty_cache(feed, inputs))) if self._generates else run

    def _open(self, model: ir.Model, steps: bool, threads: int | None = None) -> Runner:
        parts = drafts(model, Path(tempfile.mkdtemp(dir=self._scratch)) / "model.onnx")
        for part in parts:
            write(part)
        open_file = functools.partial(self._sandbox.open, threads=threads)
        run = open_decoder(parts[0].path, open_file) if steps else open_file(parts[0].path)
        for part in parts:
            part.path.unlink()  # an external data file may still be mapped, so it goes with the scratch folder
        return run


def _only_outputs(model: ir.Model, values: Sequence[ir.Value]) -> None:
    for value in values:
        value.dtype = ir.DataType.FLOAT
    model.graph.outputs[:] = values
