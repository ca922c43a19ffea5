"""`build`: a model in, a checked bundle out."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

import onnx_ir as ir

from onnxpress.bundle.staging import Stage, staged
from onnxpress.errors import OnnxpressError
from onnxpress.graph.opsets import with_opset
from onnxpress.measure.checks import none_failed, only_outputs
from onnxpress.measure.fidelity import Judge
from onnxpress.pipeline.arguments import Names, PathLike, as_bytes, as_names, as_path, as_patterns, check_range
from onnxpress.pipeline.build_request import BuildRequest, SavedPlan, read_plans
from onnxpress.pipeline.judging import Jury
from onnxpress.pipeline.making import Maker
from onnxpress.pipeline.publishing import complete_bundle
from onnxpress.pipeline.rewriting import REWRITING_OPSET, fp32_checker, keep_outputs, rewrite_checked
from onnxpress.pipeline.sampling import choose_samples, split_samples
from onnxpress.pipeline.trials import original_runner, source_trials
from onnxpress.progress import Progress, silent
from onnxpress.quantization.apply import needed_opset
from onnxpress.results import BuildResult, SampleReport
from onnxpress.samples.reading import Data
from onnxpress.sources.opening import open_source
from onnxpress.sources.source import Source
from onnxpress.tuning.tuner import Tuner
from onnxpress.tuning.workbench import Workbench


def build(
    model: PathLike,
    output: PathLike,
    *,
    task: str | None = None,
    precision: Names | None = None,
    target: str | None = None,
    revision: str | None = None,
    pooling: str | None = None,
    labels: Names | None = None,
    opset: int | None = None,
    outputs: Names | None = None,
    keep_padding: bool = False,
    exclude: Names = (),
    block_size: int | None = None,
    data: Data | None = None,
    columns: Mapping[str, str] | None = None,
    samples: int | None = None,
    calibration: bool = True,
    min_agreement: float | None = None,
    max_size: int | str | None = None,
    search_seconds: float = 180,
    plan: PathLike | None = None,
    trust_remote_code: bool = False,
    allow_pickle: bool = False,
    progress: Progress = silent,
) -> BuildResult:
    """Turn `model` (a Hub id, a model's folder or an .onnx file) into a bundle in the folder `output`.

    The precision is int8 and the target is cpu unless given. A bundle that falls short of a check or of its budget
    is still written, and the result's `passed` is False.
    """
    check_range(search_seconds, "--search-seconds", 0, 10**6)
    request = BuildRequest(
        task=task,
        precision=None if precision is None else as_names(precision),
        target=target,
        revision=revision,
        pooling=pooling,
        labels=None if labels is None else as_names(labels),
        opset=opset,
        outputs=None if outputs is None else as_names(outputs),
        keep_padding=keep_padding,
        exclude=as_patterns(exclude) or None,
        block_size=block_size,
        column=dict(columns) if columns else None,
        samples=samples,
        no_calibration=not calibration,
        min_agreement=min_agreement,
        max_size=None if max_size is None else as_bytes(max_size, "--max-size"),
        trust_remote_code=trust_remote_code,
        allow_pickle=allow_pickle,
    )
    request, plans = (request, {}) if plan is None else read_plans(as_path(plan), os.fspath(model), request)
    if isinstance(data, str | os.PathLike) and not as_path(data).exists():
        raise OnnxpressError(f"The data file {os.fspath(data)} does not exist. Check the path given to --data.")
    if as_path(model).exists() and as_path(model).resolve().is_relative_to(as_path(output).resolve()):
        raise OnnxpressError(f"The model lies in the output folder {os.fspath(output)}. Choose another folder.")
    with staged(as_path(output)) as stage:
        return _build(os.fspath(model), output, data, request, plans, search_seconds, stage, progress)


def _build(
    model: str,
    output: PathLike,
    data: Data | None,
    request: BuildRequest,
    plans: dict[str, SavedPlan],
    search_seconds: float,
    stage: Stage,
    progress: Progress,
) -> BuildResult:
    progress("Loading the model", None)
    source = open_source(request.source(model))
    frontend, original = source.frontend, original_runner(source)
    original = only_outputs(original, request.outputs) if request.outputs else original
    chosen = choose_samples(frontend, source.inputs, data, request.column, request.samples)
    split = split_samples(frontend, source.inputs, chosen)

    progress("Exporting", None)
    graph, target = _float_graph(source, request), request.settings(request.precisions[0]).target
    progress("Running the original", None)
    trials, bench = source_trials(source, original), Workbench(stage.scratch, target)
    jury = Jury(original, frontend, split.held_out, split.references, trials)
    steering, unlike = (Judge.of(original, frontend, part) for part in (split.steering, split.unlike))
    rewritten = rewrite_checked(graph, request.keep_padding, fp32_checker(bench, trials), progress)

    calibration = () if request.no_calibration else split.calibration
    tuner = Tuner(rewritten.model, bench, calibration, steering, unlike if split.unlike else None, progress)
    made, notes = Maker(
        request, frontend, split, bench, tuner, jury, stage.bundle, plans, search_seconds, progress
    ).make_all()

    result = BuildResult(
        as_path(output),
        source.name,
        frontend.task.name,
        target.name,
        none_failed(rewritten.checks) and all(item.report.passed for item in made),
        source.size,
        tuple(item.report for item in made),
        rewritten.reports,
        rewritten.checks,
        SampleReport(split.origin, split.tuned_on, len(split.held_out), frontend.count_truncated(chosen.samples)),
        tuple(filter(None, (*source.notes, *split.notes, jury.examiner.note, *notes))),
    )
    progress("Writing the bundle", None)
    command = request.command(model, as_path(output), data)
    complete_bundle(stage.bundle, source, request, made, jury.references.expected, result, command)
    return result


def _float_graph(source: Source, request: BuildRequest) -> ir.Model:
    graph = source.export()
    _refuse_dropping_the_answer(source, request.outputs)
    keep_outputs(graph, request.outputs)
    request.settings(request.precisions[0]).filter.refuse_idle_patterns(graph)
    needed = max(needed_opset(request.settings(precision)) for precision in request.precisions)
    return with_opset(graph, request.opset or max(needed, REWRITING_OPSET), "Building")


def _refuse_dropping_the_answer(source: Source, outputs: Sequence[str] | None) -> None:
    task = source.frontend.task
    if outputs is None or set(task.outputs) <= set(outputs):
        return
    # An embedder's answer can be read from its pooled output alone. No other task's can do without any.
    if "sentence_embedding" not in task.outputs or "sentence_embedding" not in outputs:
        raise OnnxpressError(f"The checks of {task.name} read {task.outputs[-1]}. Add it to --outputs.")
