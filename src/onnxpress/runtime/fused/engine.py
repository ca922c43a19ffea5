"""Run one of a bundle's ONNX files as programs of fused kernels, with small ONNX Runtime graphs around them."""

from __future__ import annotations

from collections.abc import Mapping
from pathlib import Path

from onnxpress.errors import OnnxpressError, check_threads, first_line
from onnxpress.runtime.fused import program as p
from onnxpress.runtime.fused.kernels.compiler import chosen_instructions
from onnxpress.runtime.fused.running import RunningProgram
from onnxpress.runtime.fused.sizes import require
from onnxpress.runtime.fused.team import team, usual_threads
from onnxpress.runtime.fused.weights import Weights
from onnxpress.runtime.session import Session
from onnxpress.runtime.tensors import Runner, Tensors, TensorType

_INVALID = (ValueError, LookupError, TypeError, OverflowError, AttributeError)


def program_path(model: Path) -> Path:
    return model.with_suffix(p.SUFFIX)


def graph_path(model: Path, number: int) -> Path:
    return model.with_suffix(f"{p.SUFFIX}_{number}")


class FusedEngine:
    def __init__(self, model: Path, threads: int | None = None) -> None:
        """Raises UnavailableError if no kernel can run here."""
        check_threads(threads)
        threads = threads or usual_threads()
        self._name, instructions, path = model.name, chosen_instructions(), program_path(model)
        try:
            fused = p.from_json(path.read_bytes())
            files = {file.name: file for file in model.parent.iterdir() if file.name.startswith(model.name)}
            self._parts: list[Runner] = []
            for number, part in enumerate(fused.parts):
                if isinstance(part, p.Graph):
                    require(part.file == graph_path(model, number).name, "it names another model's graph")
                    own = 1 if part.is_light else threads
                    self._parts.append(Session(graph_path(model, number), (), own, lasting=True, name=model.name))
                else:
                    self._parts.append(RunningProgram(part, Weights(files), instructions, threads))
            first = self._parts[0]
            if not isinstance(first, Session):
                raise ValueError("it does not start with a graph")
        except (*_INVALID, OSError, RecursionError) as error:
            raise OnnxpressError(
                f"{path} is damaged ({first_line(error)}). Copy or build the bundle again, or use --engine onnxruntime."
            ) from error
        self.inputs: Mapping[str, TensorType] = first.inputs  # the first graph declares and validates every input
        self._outputs, self._instructions = fused.outputs, instructions
        # Wake helper threads while a light first graph runs. Beside a heavy one they would compete with ONNX Runtime.
        self._early_threads = threads if getattr(fused.parts[0], "is_light", False) else 1

    def __call__(self, feed: Tensors) -> Tensors:
        if self._early_threads > 1:
            team(self._instructions).rouse(self._early_threads)
        values = dict(feed)
        try:
            for part in self._parts:
                values.update(part(values))
            return {name: values[name] for name in self._outputs}
        except _INVALID as error:
            raise OnnxpressError(f"{self._name} fails on this input: {first_line(error)}.") from error
