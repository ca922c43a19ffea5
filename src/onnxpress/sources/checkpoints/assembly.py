"""What a task makes of a loaded model, before it is checked and traced."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from onnxpress.sources.checkpoints.loading import Loaded
from onnxpress.sources.source import Source
from onnxpress.sources.tracing.runner import TorchRunner
from onnxpress.tasks.frontend import Frontend
from onnxpress.tasks.task import Tensors


@dataclass(frozen=True)
class Parts:
    frontend: Frontend
    runner: TorchRunner
    example: Tensors  # to trace with
    save_files: Callable[[Path], None]  # the config, and the tokenizer or preprocessor
    notes: tuple[str, ...] = ()

    def as_source(self, loaded: Loaded) -> Source:
        loaded.refuse_untrained(self.runner, self.example)
        return Source(
            loaded.checkpoint.name,
            loaded.checkpoint.revision,
            self.frontend,
            list(self.runner.inputs),
            loaded.task.outputs,
            loaded.size(self.runner, self.example),
            loaded.running(self.runner),
            functools.partial(loaded.export, self.runner, self.example),
            self.save_files,
            self.notes,
            streamed=loaded.streamed is not None,
            licence=loaded.checkpoint.licence,
        )
