"""Turn a trained model into ONNX files that are small, fast and shown to be right.

The names in `__all__` and the types in `onnxpress.results` are the public surface. Everything else may change.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from onnxpress import results as results
from onnxpress.errors import OnnxpressError

if TYPE_CHECKING:
    from onnxpress.pipeline.bench import bench
    from onnxpress.pipeline.build import build
    from onnxpress.pipeline.inspect import inspect
    from onnxpress.pipeline.load import load
    from onnxpress.pipeline.optimize import optimize
    from onnxpress.pipeline.push import push
    from onnxpress.pipeline.quantize import quantize
    from onnxpress.pipeline.run import run
    from onnxpress.pipeline.serve import serve
    from onnxpress.pipeline.verify import verify

__all__ = [
    "OnnxpressError",
    "bench",
    "build",
    "inspect",
    "load",
    "optimize",
    "push",
    "quantize",
    "run",
    "serve",
    "verify",
]


def __getattr__(name: str) -> Any:
    # Each function brings only the libraries that it needs, and only when it is first asked for.
    if name == "__version__":
        return importlib.import_module("importlib.metadata").version(__name__)
    if name not in __all__:
        raise AttributeError(f"module 'onnxpress' has no attribute {name!r}")
    return getattr(importlib.import_module(f"onnxpress.pipeline.{name}"), name)


def __dir__() -> list[str]:
    return [*__all__, "results"]
