"""Where a file will run, and so which operators it may use."""

from __future__ import annotations

from dataclasses import dataclass

from onnxpress.errors import unknown_choice
from onnxpress.precisions import Precision


@dataclass(frozen=True)
class Target:
    name: str
    runtime_operators: bool  # ONNX Runtime's own operators (the com.microsoft domain) are available
    cheap_loops: bool  # an iteration of Loop costs microseconds, so attention can take one sequence at a time
    # On a GPU, integer products and shapes that depend on values are handed to the CPU, and wait for it.
    on_gpu: bool = False

    def for_precision(self, precision: Precision) -> Target:
        """A browser has two engines, and each precision is written for the one that runs it best."""
        return _WEBGPU if self is WEB and (precision.half or precision.scheme == "int4") else self


CPU = Target("cpu", runtime_operators=True, cheap_loops=True)
WEB = Target("web", runtime_operators=True, cheap_loops=True)
GPU = Target("gpu", runtime_operators=True, cheap_loops=False, on_gpu=True)
PORTABLE = Target("portable", runtime_operators=False, cheap_loops=False)
TARGETS = (CPU, WEB, GPU, PORTABLE)
_WEBGPU = Target("web", runtime_operators=True, cheap_loops=False, on_gpu=True)


def find_target(name: str) -> Target:
    for target in TARGETS:
        if target.name == name:
            return target
    raise unknown_choice("target", name, (target.name for target in TARGETS))
