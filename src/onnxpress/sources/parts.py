"""What a task makes of a loaded model, before it is checked and traced."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from onnxpress.sources.torch_export import TorchRunner
from onnxpress.tasks.frontend import Frontend
from onnxpress.tasks.task import Tensors


@dataclass(frozen=True)
class Parts:
    frontend: Frontend
    runner: TorchRunner
    example: Tensors  # to trace with
    save_files: Callable[[Path], None]  # the config, and the tokenizer or preprocessor
    notes: tuple[str, ...] = ()
