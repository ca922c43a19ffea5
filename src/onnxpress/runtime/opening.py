"""Open one ONNX file in the fused engine or in ONNX Runtime."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from onnxpress.runtime.fused.engine import FusedEngine, program_path
from onnxpress.runtime.session import Session
from onnxpress.runtime.tensors import Engine


def open_file(
    path: Path, providers: Sequence[str] = (), threads: int | None = None, is_fused: bool = False, lasting: bool = False
) -> Engine:
    """Open a file. One without a fused program, such as a decoder, runs in ONNX Runtime even if `is_fused`."""
    if is_fused and program_path(path).exists():
        return FusedEngine(path, threads)
    return Session(path, providers, threads, lasting)
