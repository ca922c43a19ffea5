"""Open whichever kind of model the user named."""

from __future__ import annotations

import importlib
import tempfile
from pathlib import Path

from onnxpress.errors import OnnxpressError, needing_the_full_install, unknown_choice
from onnxpress.export.checkpoints.prompts import ranks_by_prompt
from onnxpress.export.exporters import detect_task, exporter_of
from onnxpress.export.hub import Checkpoint, find_checkpoint
from onnxpress.export.modules.request import ModuleOptions, names_module
from onnxpress.export.onnx_file import open_onnx
from onnxpress.export.source import POOLINGS, Source, SourceOptions
from onnxpress.runtime.tasks import find_task
from onnxpress.runtime.tasks.task import Task


def open_source(options: SourceOptions, folder: Path | None = None) -> Source:
    """The model's config and processor files go into `folder`, or else into one that is removed again."""
    if folder is None:
        with tempfile.TemporaryDirectory(prefix="onnxpress-") as temporary:
            return open_source(options, Path(temporary))
    if options.task is not None:
        find_task(options.task)
    if options.pooling not in (None, *POOLINGS):
        raise unknown_choice("pooling", options.pooling, POOLINGS)
    if names_module(options.model) or (options.module is not None and options.module.instance is not None):
        return _open_module(options, folder)
    if options.module is not None:
        raise options.module.misplaced()
    if Path(options.model).suffix.lower() == ".onnx" and not Path(options.model).is_dir():
        return open_onnx(options, folder)
    checkpoint = find_checkpoint(options)
    _refuse_exported(checkpoint)
    prompted = ranks_by_prompt(options, checkpoint.config)
    task = (
        find_task(options.task or "text-ranking")
        if prompted
        else detect_task(options, checkpoint.folder, checkpoint.config)
    )
    _refuse_idle_options(options, task, prompted)
    if not (name := "reranker" if prompted else exporter_of(task).module):
        raise OnnxpressError(
            f"The task {task.name} is for ONNX files and PyTorch modules. Leave out --task, or choose another."
        )
    with needing_the_full_install("A checkpoint"):
        module = importlib.import_module(f"onnxpress.export.checkpoints.{name}")
    source: Source = module.export(checkpoint, task, folder)
    return source


def _refuse_exported(checkpoint: Checkpoint) -> None:
    """A bundle, or another exporter's output, looks like a checkpoint until its weights are needed."""
    folder = checkpoint.folder
    has_weights = checkpoint.on_hub or any(folder.glob("*.safetensors")) or any(folder.glob("*.bin"))
    if not has_weights and (exported := sorted([*folder.glob("*.onnx"), *folder.glob("onnx/*.onnx")])):
        raise OnnxpressError(f"{folder} holds ONNX files and no checkpoint. Name one of them, such as {exported[0]}.")


def _open_module(options: SourceOptions, folder: Path) -> Source:
    # A source that was read from a manifest comes with its revision, so this also keeps a manifest from running code.
    if options.revision is not None:
        raise OnnxpressError(f"{options.model} is not on the Hub, so it has no revision. Name it without one.")
    if options.pooling is not None:
        raise OnnxpressError("A module's forward does its own pooling. Leave out --pooling.")
    if options.prompt or options.score_tokens or options.score_temperature is not None:
        raise OnnxpressError("A module's forward makes its own score. Leave out --prompt and the --score options.")

    with needing_the_full_install("A PyTorch module"):
        from onnxpress.export.modules.opening import open_module  # torch takes seconds to import

    return open_module(options, options.module or ModuleOptions(), folder)


def _refuse_idle_options(options: SourceOptions, task: Task, prompted: bool) -> None:
    if options.pooling and not exporter_of(task).pools:
        raise OnnxpressError(f"{task.name} makes no embedding to pool. Leave out --pooling.")
    if (prompted and task.name != "text-ranking") or (not prompted and options.score_temperature is not None):
        raise OnnxpressError(
            "--prompt, --score-tokens and --score-temperature make a language model rank documents. "
            "Use them with --task text-ranking, or leave them out."
        )
