"""Map precisions and tasks to their Transformers.js names, and choose a bundle's default file for wasm and WebGPU."""

from __future__ import annotations

from onnxpress.precisions import FP32, Verdicts, best_checked, find_precision
from onnxpress.targets import WEB

WASM, WEBGPU = "wasm", "webgpu"
# The fastest on wasm comes first. Transformers.js has no name for int8-weights.
DTYPES = {"int8": "q8", "fp32": "fp32", "int4": "q4", "fp16": "fp16", "int4-fp16": "q4f16"}
# A cross-encoder is a classifier with one label, and is loaded as one.
_PIPELINES = {
    "text-ranking": "text-classification",
    **dict.fromkeys(("tensors", "sparse-embedding", "multi-vector-embedding")),
}


def pipeline_name(task: str) -> str | None:
    return _PIPELINES.get(task, task)


def is_for_webgpu(precision: str) -> bool:
    return WEB.for_precision(find_precision(precision)).on_gpu


def default_precision(verdicts: Verdicts, device: str) -> str | None:
    """Return the precision that Transformers.js should load by default, among those that did best in their checks."""
    named = best_checked({name: verdicts[name] for name in verdicts if name in DTYPES})
    for_gpu = [name for name in named if is_for_webgpu(name)] or [name for name in named if name == FP32.name]
    if device == WEBGPU and for_gpu:
        return for_gpu[0]
    return min(named, key=list(DTYPES).index, default=None)
