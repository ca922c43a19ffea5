"""Check whether a model fits in wasm's 4 GiB of memory."""

from __future__ import annotations

from collections.abc import Sequence

from onnxpress import figures
from onnxpress.errors import OnnxpressError
from onnxpress.precisions import INT8, Precision
from onnxpress.web.engines import is_for_webgpu

WASM_WEIGHT_BYTES = 3_500_000_000  # the rest is for the runtime, a weight being repacked, and activations
_LIMIT = f"wasm has 4 GiB of memory, which leaves about {WASM_WEIGHT_BYTES / 1e9:g} GB for weights"


def refuse_too_large(fp32_size: int, precisions: Sequence[Precision], any_will_do: bool) -> None:
    """Refuse a precision whose estimated size cannot fit in wasm. Precisions meant for WebGPU are exempt."""
    sizes = {precision.name: int(fp32_size * precision.share) for precision in precisions}
    too_large = [name for name, size in sizes.items() if size > WASM_WEIGHT_BYTES and not is_for_webgpu(name)]
    if too_large and not any_will_do:
        fits = fp32_size * INT8.share <= WASM_WEIGHT_BYTES
        raise OnnxpressError(
            f"In {too_large[0]} this model takes about {figures.size(sizes[too_large[0]])}, and {_LIMIT}. Use "
            f"--precision {'int8, or ' if fits else ''}int4-fp16 for WebGPU, or a smaller model."
        )


def wasm_objection(precision: Precision, file_size: int) -> str | None:
    """Return why a finished file cannot load on wasm, or None if it fits."""
    loaded = file_size * (2 if precision.half and precision.scheme is None else 1)  # wasm widens fp16 weights
    return f"its weights take {figures.size(loaded)} once loaded, and {_LIMIT}" if loaded > WASM_WEIGHT_BYTES else None
