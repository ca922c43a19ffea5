"""Wrap an ONNX Runtime session, with inputs bound by name and errors that say what to do."""

from __future__ import annotations

import functools
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import onnxruntime as ort

from onnxpress.disk.files import file_version
from onnxpress.errors import OnnxpressError, check_threads, first_line
from onnxpress.runtime.forks import ForkSafe
from onnxpress.runtime.providers import (
    CPU_PROVIDER,
    PlacedNode,
    UnloadableError,
    check_placement,
    configure,
    find_provider,
    placement,
)
from onnxpress.runtime.tensors import Array, TensorType

ort.disable_telemetry_events()

_FATAL_ONLY = 4  # errors reach us as exceptions; logged as well, they would land in the user's terminal
_USUAL_TOKENS = 2048  # a batch has no more, unless it is one long text
_INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
_NUMPY_TYPES: dict[str, np.dtype[np.generic]] = {
    f"tensor({name})": np.dtype({"float": "float32", "string": "object"}.get(name, name))
    for name in ("float", "float16", "double", "bool", "string", *_INTEGERS)
}


class Session:
    def __init__(
        self,
        model: Path | bytes,
        providers: Sequence[str] = (),
        threads: int | None = None,
        lasting: bool = False,
        name: str = "",
    ) -> None:
        """`lasting` limits the memory that a long-lived session retains. `name` replaces the file's name in errors."""
        self.name, self._lasting = name or _name(model), lasting
        threads = _checked_threads(threads)
        chosen = list(dict.fromkeys(map(find_provider, providers))) or [CPU_PROVIDER]
        file = (model.absolute(), file_version(model)) if isinstance(model, Path) else None
        session = _open(model, chosen, threads, lasting)
        has_threads = threads != 1 or chosen != [CPU_PROVIDER]
        self._session = ForkSafe(session, has_threads, functools.partial(_for_child, file, chosen, threads))
        self._placement = placement(session) if chosen != [CPU_PROVIDER] else []
        self.warning = check_placement(self.name, chosen, self._placement)
        if self.warning:
            logging.getLogger("onnxpress").warning(self.warning)
        self.inputs: Mapping[str, TensorType] = {item.name: _tensor_type(item) for item in session.get_inputs()}
        ports = (*session.get_inputs(), *session.get_overridable_initializers())
        self._dtypes = [(item.name, _tensor_type(item).dtype) for item in ports]
        self.outputs: list[str] = [item.name for item in session.get_outputs()]

    def __call__(self, feed: Mapping[str, Array]) -> dict[str, Array]:
        """Run the model. Unused entries of `feed` are ignored, and the rest are cast to the inputs' types."""
        if not self.inputs.keys() <= feed.keys():
            missing = [name for name in self.inputs if name not in feed]
            raise OnnxpressError(f"{self.name} needs the input {', '.join(missing)}, but was given {', '.join(feed)}.")
        with self._session.use() as session:
            return self._run(session, feed)

    def _run(self, session: ort.InferenceSession, feed: Mapping[str, Array]) -> dict[str, Array]:
        try:
            own = {name: np.asarray(feed[name], dtype) for name, dtype in self._dtypes if name in feed}
            return dict(zip(self.outputs, session.run(None, own, self._options_for(own)), strict=True))
        except Exception as error:
            raise OnnxpressError(f"{self.name} fails on this input: {' '.join(str(error).split())[:400]}") from error

    def _options_for(self, feed: Mapping[str, Array]) -> ort.RunOptions | None:
        """Shrink the memory arena after an unusually large call, since ONNX Runtime would keep that memory for good."""
        if not self._lasting or "input_ids" not in feed or feed["input_ids"].size <= _USUAL_TOKENS:
            return None
        options = ort.RunOptions()
        options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
        return options

    def left_to_cpu(self) -> list[PlacedNode]:
        """Return the nodes that fell back to the CPU. Shape arithmetic is among them by design."""
        return [node for node in self._placement if node.provider == CPU_PROVIDER]


def _open(model: Path | bytes, providers: Sequence[str], threads: int, lasting: bool) -> ort.InferenceSession:
    options = ort.SessionOptions()
    options.log_severity_level = _FATAL_ONLY
    options.intra_op_num_threads = threads
    # ONNX Runtime would keep a plan of memory for every shape that it is ever given.
    options.enable_mem_pattern = not lasting
    # Threads that spin after a call would take the cores from whatever runs next.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    if isinstance(model, bytes):
        options.graph_optimization_level = ort.GraphOptimizationLevel.ORT_DISABLE_ALL
    named = configure(options, providers)
    try:
        source = str(model) if isinstance(model, Path) else model
        session = ort.InferenceSession(source, options, providers=named, enable_fallback=False)
    except Exception as error:  # ONNX Runtime's errors share no narrower base
        if "Failed to get a WebGPU" in str(error):
            raise OnnxpressError(
                f"WebGPU did not start: {_tail(error)} Check the graphics driver, or leave out --provider."
            ) from error
        raise UnloadableError(
            f"ONNX Runtime {ort.__version__} cannot load {_name(model)}: {first_line(error)}"
        ) from error
    if missing := set(providers) - set(session.get_providers()):
        raise OnnxpressError(f"{', '.join(sorted(missing))} did not start. Check its drivers, or use the CPU.")
    return session


def _for_child(
    file: tuple[Path, object] | None, providers: Sequence[str], threads: int, inherited: ort.InferenceSession
) -> ort.InferenceSession:
    """Open a new session for a forked child, or return the inherited one if the model's file has changed."""
    if list(providers) != [CPU_PROVIDER]:
        raise OnnxpressError(
            f"{providers[0]} was started before this process was forked, and a device does not survive a fork. "
            "Load the model only after forking, or start processes by spawning."
        )
    if file is not None and file_version(file[0]) == file[1]:
        session = _open(file[0], providers, threads, lasting=True)
        if file_version(file[0]) == file[1]:
            return session
    # A changed file would not match the tokenizer and labels in memory. The inherited session has lost its thread
    # pool, so the calling thread does all of the work.
    logging.getLogger("onnxpress").warning(
        "The model's file has changed or gone since it was loaded, so this forked process runs its parent's copy, on "
        "one thread. Load the model again to run the file that is there now."
    )
    return inherited


def _name(model: Path | bytes) -> str:
    return model.name if isinstance(model, Path) else "the graph"


def _checked_threads(threads: int | None) -> int:
    check_threads(threads)
    return threads or 0


def _tail(error: Exception) -> str:
    """Return the cause of a WebGPU error, without the C++ signatures that come before it."""
    return "Failed to get" + " ".join(str(error).rpartition("Failed to get")[2].split()).rstrip(".")[:300] + "."


def _tensor_type(port: ort.NodeArg) -> TensorType:
    return TensorType(_NUMPY_TYPES.get(port.type), tuple(port.shape or ()))
