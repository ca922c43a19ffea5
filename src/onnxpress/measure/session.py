"""ONNX Runtime, with inputs bound by name and errors that say what to do."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxpress.errors import OnnxpressError, first_line
from onnxpress.graph.layout import to_bytes
from onnxpress.graph.tensors import Array

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # read once, at import

import onnxruntime as ort

ort.disable_telemetry_events()

CPU_PROVIDER = "CPUExecutionProvider"
_FATAL_ONLY = 4  # errors reach us as exceptions; logged as well, they would land in the user's terminal


class UnloadableError(OnnxpressError):
    pass


class Session:
    def __init__(self, model: Path | bytes, providers: Sequence[str] = (), threads: int | None = None) -> None:
        self.name = model.name if isinstance(model, Path) else "the graph"
        options = ort.SessionOptions()
        options.log_severity_level = _FATAL_ONLY
        options.intra_op_num_threads = _checked_threads(threads)
        # Threads that spin after a call would take the cores from whatever runs next.
        options.add_session_config_entry("session.force_spinning_stop", "1")
        if isinstance(model, bytes):
            options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
        chosen = [_provider(name) for name in providers] or [CPU_PROVIDER]
        try:
            source = str(model) if isinstance(model, Path) else model
            self._session = ort.InferenceSession(source, options, providers=chosen, enable_fallback=False)
        except Exception as error:  # ONNX Runtime's errors share no narrower base
            raise UnloadableError(
                f"ONNX Runtime {ort.__version__} cannot load {self.name}: {first_line(error)}"
            ) from error
        if missing := set(chosen) - set(self._session.get_providers()):
            raise OnnxpressError(f"{', '.join(sorted(missing))} did not start. Check its drivers, or use the CPU.")
        self._types = {item.name: _numpy_type(item.type) for item in self._session.get_inputs()}
        self._optional = {item.name: _numpy_type(item.type) for item in self._session.get_overridable_initializers()}
        self.outputs: list[str] = [item.name for item in self._session.get_outputs()]

    def __call__(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        """Takes what it needs from `feed`, in the types that it needs."""
        if missing := [name for name in self._types if name not in feed]:
            raise OnnxpressError(f"{self.name} needs the input {', '.join(missing)}, but was given {', '.join(feed)}.")
        try:
            own = {
                name: np.asarray(feed[name], dtype)
                for name, dtype in (self._types | self._optional).items()
                if name in feed
            }
            return dict(zip(self.outputs, self._session.run(None, own), strict=True))
        except Exception as error:
            raise OnnxpressError(f"{self.name} fails on this input: {' '.join(str(error).split())[:400]}") from error


def evaluate(model: ir.Model, feed: Mapping[str, Array]) -> list[Array]:
    """Run a small graph once."""
    return list(Session(to_bytes(model), threads=1)(feed).values())


def _checked_threads(threads: int | None) -> int:
    if threads is not None and not 1 <= threads <= 1024:
        raise OnnxpressError(f"--threads must be between 1 and 1024, not {threads}.")
    return threads or 0


def _provider(name: str) -> str:
    available: list[str] = ort.get_available_providers()
    for provider in available:
        if name.lower() in (provider.lower(), provider.lower().removesuffix("executionprovider")):
            return provider
    raise OnnxpressError(
        f"This ONNX Runtime has no provider {name!r}, only {', '.join(available)}. "
        "Install a build that has it, such as onnxruntime-gpu."
    )


def _numpy_type(name: str) -> np.dtype[np.generic] | None:
    is_tensor = name.startswith("tensor(")
    return ir.DataType[name.removeprefix("tensor(").removesuffix(")").upper()].numpy() if is_tensor else None
