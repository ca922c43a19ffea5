"""`quantize`: quantize an ONNX file by streaming its weights, without running the model."""

from __future__ import annotations

import shlex

import psutil

from onnxpress.arguments import Names, PathLike, as_bytes, as_path, as_patterns
from onnxpress.errors import OnnxpressError, check_threads, unknown_choice
from onnxpress.graph.dtypes import type_name
from onnxpress.graph.edit import opset
from onnxpress.graph.normalize import finish, normalize
from onnxpress.graph.reading import read_model
from onnxpress.graph.writing import DEFAULT_THREADS, WRITER_KEY, check_destination, draft, write
from onnxpress.precisions import FP32, PRECISIONS, SAFE_UNCHECKED
from onnxpress.progress import Progress, silent
from onnxpress.quantization.apply import apply_plan, check_settings, ready_for
from onnxpress.quantization.half import to_half
from onnxpress.quantization.plan import plain_plan, report_weights
from onnxpress.quantization.settings import Filter, Settings
from onnxpress.quantization.sites import find_weights
from onnxpress.results import QuantizeResult
from onnxpress.targets import find_target

_BYTES_PER_THREAD = 40_000_000  # the largest chunk of a weight's rows, and the temporaries made from it
_PRECISIONS = {precision.name: precision for precision in PRECISIONS if precision is not FP32}


def quantize(
    model: PathLike,
    output: PathLike,
    *,
    precision: str | None = None,
    target: str = "cpu",
    granularity: str | None = None,
    block_size: int | None = None,
    symmetric: bool = True,
    include: Names = (),
    exclude: Names = (),
    threads: int | None = None,
    max_memory: int | str | None = None,
    external_data: bool | None = None,
    dry_run: bool = False,
    progress: Progress = silent,
) -> QuantizeResult:
    """Quantize the ONNX file `model` into `output`, in memory that does not grow with the model.

    The precision is int8-weights unless given. The model is never run, so the result is not checked: the last of
    its notes gives the `verify` command for that.
    """
    precision = SAFE_UNCHECKED.name if precision is None else precision
    if precision not in tuple(_PRECISIONS):
        raise unknown_choice("precision", precision, _PRECISIONS)
    chosen, names = _PRECISIONS[precision], Filter(as_patterns(include), as_patterns(exclude))
    settings = Settings(chosen, find_target(target).for_precision(chosen), granularity, block_size, symmetric, names)
    check_settings(settings)
    check_threads(threads)
    memory = None if max_memory is None else as_bytes(max_memory, "--max-memory")

    progress("Reading the graph", None)
    source = read_model(as_path(model))
    check_destination(as_path(output), source.files)
    normalize(source.model)
    graph = ready_for(source.model, settings)
    names.refuse_idle_patterns(graph)
    weights = find_weights(graph)
    types_before = [type_name(weight.value.dtype) for weight in weights if weight.value.dtype is not None]
    plan = plain_plan(weights, settings)
    apply_plan(graph, plan, settings)
    reports = report_weights(weights, plan, settings, to_half(graph, settings))
    graph.metadata_props[WRITER_KEY] = precision
    finish(graph)

    result = draft(graph, as_path(output), external_data, settings.target.max_file_bytes)
    if not dry_run:
        write(result, source.files, _threads(threads, memory), lambda share: progress("Writing", share))
    notes = []
    if opset(graph) != opset(source.model):
        notes.append(
            f"The opset went from {opset(source.model)} to {opset(graph)}, the oldest that can hold {precision}."
        )
    if [report.stored_as for report in reports] == types_before:
        notes.append("No weight changed: the model has none that this precision applies to.")
    if not dry_run:
        check = shlex.join(["onnxpress", "verify", str(as_path(model)), str(as_path(output)), "--data", "YOUR_SAMPLES"])
        notes.append(f"Nothing was checked, because quantize never runs the model. To check the result: {check}")
    return QuantizeResult(result.files, precision, source.size, result.size, not dry_run, reports, tuple(notes))


def _threads(asked: int | None, max_memory: int | None) -> int:
    threads = asked or DEFAULT_THREADS
    if max_memory is None:
        return threads
    held = psutil.Process().memory_info().rss
    if max_memory < held + _BYTES_PER_THREAD:
        raise OnnxpressError(
            f"--max-memory is {max_memory / 1e6:.0f} MB, but Python and this graph hold {held / 1e6:.0f} MB already. "
            f"Allow at least {(held + _BYTES_PER_THREAD) // 10**6 + 5} MB."
        )
    return min(threads, (max_memory - held) // _BYTES_PER_THREAD)
