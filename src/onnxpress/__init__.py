"""Turn a trained model into ONNX files that are small, fast and shown to be right.

The names in `__all__` and the types in `onnxpress.results` are the public surface. Everything else may change.
"""

from __future__ import annotations

import functools
import importlib
from typing import TYPE_CHECKING, Any, NoReturn

from onnxpress import results as results
from onnxpress.errors import OnnxpressError, needing_the_full_install
from onnxpress.version import __version__ as __version__

if TYPE_CHECKING:
    from onnxpress.pipeline.bench import bench
    from onnxpress.pipeline.build import build
    from onnxpress.pipeline.inspect import inspect
    from onnxpress.pipeline.optimize import optimize
    from onnxpress.pipeline.push import push
    from onnxpress.pipeline.quantize import quantize
    from onnxpress.pipeline.run import run
    from onnxpress.pipeline.serve import asgi_app, serve
    from onnxpress.pipeline.verify import verify
    from onnxpress.runtime.model import load

__all__ = [
    "OnnxpressError",
    "asgi_app",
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
    # Import lazily, so that each function loads only the libraries that it needs.
    if name not in __all__:
        raise AttributeError(f"module 'onnxpress' has no attribute {name!r}")
    module = {"load": "runtime.model", "asgi_app": "pipeline.serve"}.get(name, f"pipeline.{name}")
    try:
        with needing_the_full_install(f"`{name}`"):
            return getattr(importlib.import_module(f"onnxpress.{module}"), name)
    except OnnxpressError as error:
        return functools.partial(_refuse, error)  # fail only on a call, so help() and `import *` still work


def _refuse(error: OnnxpressError, /, *arguments: object, **keywords: object) -> NoReturn:
    raise error


def __dir__() -> list[str]:
    return [*__all__, "results"]
