"""Where a file will run, and so which operators it may use."""

from __future__ import annotations

from dataclasses import dataclass

from onnxpress.errors import unknown_choice


@dataclass(frozen=True)
class Target:
    name: str
    runtime_operators: bool  # ONNX Runtime's own operators (the com.microsoft domain) are available
    cheap_loops: bool  # an iteration of Loop costs microseconds, so attention can take one sequence at a time


CPU = Target("cpu", runtime_operators=True, cheap_loops=True)
PORTABLE = Target("portable", runtime_operators=False, cheap_loops=False)
TARGETS = (CPU, PORTABLE)


def find_target(name: str) -> Target:
    for target in TARGETS:
        if target.name == name:
            return target
    raise unknown_choice("target", name, (target.name for target in TARGETS))
