"""The deployment targets (cpu, web, gpu, portable), which decide the operators that a file may use."""

from __future__ import annotations

from dataclasses import dataclass

from onnxpress.errors import unknown_choice
from onnxpress.precisions import Precision


@dataclass(frozen=True)
class Target:
    name: str
    runtime_operators: bool  # ONNX Runtime's own operators (the com.microsoft domain) are available
    cheap_loops: bool  # an iteration of Loop costs microseconds, so attention can take one sequence at a time
    # On a GPU, integer matmuls and shapes that depend on values are handed to the CPU, and wait for it.
    on_gpu: bool = False
    on_wasm: bool = False  # each node costs tens of microseconds, so fused operators win where on a CPU they lose
    max_file_bytes: int | None = None  # beyond this, weights go into data files of at most this size

    @property
    def usual_precision(self) -> str:
        """The default precision when the build can run the model, to calibrate and check it."""
        return "fp16" if self.on_gpu else "int8"

    def for_precision(self, precision: Precision) -> Target:
        """Return the target to build this precision for. On the web, fp16 and int4 go to WebGPU, the rest to WASM."""
        return _WEBGPU if self is WEB and (precision.half or precision.scheme == "int4") else self


# A browser limits one buffer to about 2 GB, and loading a file with inline weights takes three times its size.
_WEB_FILE_BYTES = 512 * 10**6

CPU = Target("cpu", runtime_operators=True, cheap_loops=True)
WEB = Target("web", runtime_operators=True, cheap_loops=True, on_wasm=True, max_file_bytes=_WEB_FILE_BYTES)
GPU = Target("gpu", runtime_operators=True, cheap_loops=False, on_gpu=True)
PORTABLE = Target("portable", runtime_operators=False, cheap_loops=False)
TARGETS = (CPU, WEB, GPU, PORTABLE)
_WEBGPU = Target("web", runtime_operators=True, cheap_loops=False, on_gpu=True, max_file_bytes=_WEB_FILE_BYTES)


def find_target(name: str) -> Target:
    for target in TARGETS:
        if target.name == name:
            return target
    raise unknown_choice("target", name, (target.name for target in TARGETS))
