"""Open whichever kind of model the user named."""

from __future__ import annotations

from pathlib import Path

from onnxpress.errors import OnnxpressError, unknown_choice
from onnxpress.sources.detection import detect_task
from onnxpress.sources.hub import find_checkpoint, read_json
from onnxpress.sources.onnx_file import open_onnx
from onnxpress.sources.source import POOLINGS, Source, SourceRequest
from onnxpress.tasks import find_task


def open_source(request: SourceRequest) -> Source:
    if request.task is not None:
        find_task(request.task)
    if request.pooling not in (None, *POOLINGS):
        raise unknown_choice("pooling", request.pooling, POOLINGS)
    if Path(request.model).suffix.lower() == ".onnx" and not Path(request.model).is_dir():
        return open_onnx(request)
    checkpoint = find_checkpoint(request)
    config = read_json(checkpoint.folder / "config.json")
    if not isinstance(config, dict):
        raise OnnxpressError(f"The config.json of {request.model} is not a model's config. Save the model again.")
    task = detect_task(request, checkpoint.folder, config)
    if not task.auto_class:
        raise OnnxpressError(f"The task {task.name} is for ONNX files. Leave out --task, or choose another.")

    from onnxpress.sources.pretrained import open_pretrained  # torch takes seconds to import

    return open_pretrained(checkpoint, task)
