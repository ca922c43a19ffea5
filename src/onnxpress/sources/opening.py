"""Open whichever kind of model the user named."""

from __future__ import annotations

from pathlib import Path

from onnxpress.errors import OnnxpressError, unknown_choice
from onnxpress.json_files import read_json
from onnxpress.samples.sample import Kind
from onnxpress.sources.checkpoints.prompts import ranks_by_prompt
from onnxpress.sources.detection import detect_task
from onnxpress.sources.hub import Checkpoint, find_checkpoint
from onnxpress.sources.modules.request import ModuleRequest, names_module
from onnxpress.sources.onnx_file import open_onnx
from onnxpress.sources.source import POOLINGS, Source, SourceRequest
from onnxpress.tasks import find_task
from onnxpress.tasks.task import Task


def open_source(request: SourceRequest) -> Source:
    if request.task is not None:
        find_task(request.task)
    if request.pooling not in (None, *POOLINGS):
        raise unknown_choice("pooling", request.pooling, POOLINGS)
    if names_module(request.model) or (request.module is not None and request.module.instance is not None):
        return _open_module(request)
    if request.module is not None:
        raise request.module.misplaced()
    if Path(request.model).suffix.lower() == ".onnx" and not Path(request.model).is_dir():
        return open_onnx(request)
    checkpoint = find_checkpoint(request)
    _refuse_exported(checkpoint)
    config = read_json(checkpoint.folder / "config.json")
    if not isinstance(config, dict):
        raise OnnxpressError(f"The config.json of {request.model} is not a model's config. Save the model again.")
    prompted = ranks_by_prompt(request, config)
    task = find_task(request.task or "text-ranking") if prompted else detect_task(request, checkpoint.folder, config)
    _refuse_idle_options(request, task, prompted)
    if prompted:
        from onnxpress.sources.checkpoints.reranker import open_reranker

        return open_reranker(checkpoint, task)
    if task.generates:
        from onnxpress.sources.checkpoints.generative import open_generative

        return open_generative(checkpoint, task)
    if task.kind is Kind.AUDIO:
        from onnxpress.sources.checkpoints.ctc import open_ctc

        return open_ctc(checkpoint, task)
    if task.takes_candidates:
        from onnxpress.sources.checkpoints.towers import open_towers

        return open_towers(checkpoint, task)
    if not task.auto_class:
        raise OnnxpressError(
            f"The task {task.name} is for ONNX files and PyTorch modules. Leave out --task, or choose another."
        )

    from onnxpress.sources.checkpoints.pretrained import open_pretrained  # torch takes seconds to import

    return open_pretrained(checkpoint, task)


def _refuse_exported(checkpoint: Checkpoint) -> None:
    """A bundle, or another exporter's output, looks like a checkpoint until its weights are needed."""
    folder = checkpoint.folder
    has_weights = checkpoint.on_hub or any(folder.glob("*.safetensors")) or any(folder.glob("*.bin"))
    if not has_weights and (exported := sorted([*folder.glob("*.onnx"), *folder.glob("onnx/*.onnx")])):
        raise OnnxpressError(f"{folder} holds ONNX files and no checkpoint. Name one of them, such as {exported[0]}.")


def _open_module(request: SourceRequest) -> Source:
    # A source that was read from a manifest comes with its revision, so this also keeps a manifest from running code.
    if request.revision is not None:
        raise OnnxpressError(f"{request.model} is not on the Hub, so it has no revision. Name it without one.")
    if request.pooling is not None:
        raise OnnxpressError("A module's forward does its own pooling. Leave out --pooling.")
    if request.prompt or request.score_tokens or request.score_temperature is not None:
        raise OnnxpressError("A module's forward makes its own score. Leave out --prompt and the --score options.")

    from onnxpress.sources.modules.opening import open_module  # torch takes seconds to import

    return open_module(request, request.module or ModuleRequest())


def _refuse_idle_options(request: SourceRequest, task: Task, prompted: bool) -> None:
    if request.pooling and not task.embeds:
        raise OnnxpressError(f"{task.name} makes no embedding to pool. Leave out --pooling.")
    if (prompted and task.name != "text-ranking") or (not prompted and request.score_temperature is not None):
        raise OnnxpressError(
            "--prompt, --score-tokens and --score-temperature make a language model rank documents. "
            "Use them with --task text-ranking, or leave them out."
        )
