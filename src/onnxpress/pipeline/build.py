"""`build`: a model in, a checked bundle out."""

from __future__ import annotations

import dataclasses
import os
import shlex
from collections.abc import Mapping

from onnxpress.bundle.staging import Stage, staged
from onnxpress.errors import OnnxpressError
from onnxpress.pipeline.arguments import (
    Names,
    PathLike,
    as_bytes,
    as_names,
    as_path,
    as_patterns,
    as_tokens,
    check_range,
)
from onnxpress.pipeline.build_request import BuildRequest, SavedPlan, read_plans
from onnxpress.pipeline.candidates import with_candidates
from onnxpress.pipeline.continuing import continued_split
from onnxpress.pipeline.job import Job
from onnxpress.pipeline.making import make_tuned
from onnxpress.pipeline.module_arguments import DynamicAxes, Init, Module, as_module, files
from onnxpress.pipeline.publishing import build_result, complete_bundle
from onnxpress.pipeline.sampling import choose_samples, split_samples
from onnxpress.pipeline.streaming import make_streamed, refuse_what_needs_tuning
from onnxpress.progress import Progress, silent
from onnxpress.results import BuildResult
from onnxpress.samples.reading import Data
from onnxpress.sources.module_request import ModuleRequest
from onnxpress.sources.opening import open_source
from onnxpress.sources.prompts import read_prompt
from onnxpress.web.memory import refuse_too_large
from onnxpress.web.runtime import cached_runtime


def build(
    model: PathLike | Module,
    output: PathLike,
    *,
    task: str | None = None,
    precision: Names | None = None,
    target: str | None = None,
    revision: str | None = None,
    pooling: str | None = None,
    labels: Names | None = None,
    prompt: str | None = None,
    score_tokens: Names | None = None,
    score_temperature: float | None = None,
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
    verify: bool = True,
    max_memory: int | str | None = None,
    init: Init | None = None,
    weights: PathLike | None = None,
    tokenizer: object = None,
    preprocessor: object = None,
    example_inputs: object = None,
    dynamic_axes: DynamicAxes | None = None,
    output_names: Names | None = None,
    vendor_runtime: bool = False,
    trust_remote_code: bool = False,
    allow_pickle: bool = False,
    progress: Progress = silent,
) -> BuildResult:
    """Turn `model` (a Hub id, a model's folder, an .onnx file, a module or file.py:Class) into a bundle in `output`.

    The target is cpu unless given, and the precision int8, or fp16 for a GPU. A bundle that falls short of a check or
    of its budget is still written, and the result's `passed` is False; it is None if a file was not checked.
    """
    model, module = as_module(model, init, weights, tokenizer, preprocessor, example_inputs, dynamic_axes, output_names)
    check_range(search_seconds, "--search-seconds", 0, 10**6)
    request = BuildRequest(
        task=task,
        precision=None if precision is None else as_names(precision),
        target=target,
        revision=revision,
        pooling=pooling,
        labels=None if labels is None else as_names(labels),
        prompt=None if prompt is None else read_prompt(prompt),
        score_tokens=None if score_tokens is None else as_tokens(score_tokens),
        score_temperature=score_temperature,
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
        no_verify=not verify,
        max_memory=None if max_memory is None else as_bytes(max_memory, "--max-memory"),
        vendor_runtime=vendor_runtime,
        trust_remote_code=trust_remote_code,
        allow_pickle=allow_pickle,
    )
    request, plans = (request, {}) if plan is None else read_plans(as_path(plan), os.fspath(model), request)
    if isinstance(data, str | os.PathLike) and not as_path(data).exists():
        raise OnnxpressError(f"The data file {os.fspath(data)} does not exist. Check the path given to --data.")
    if request.no_verify and (data is not None or min_agreement is not None):
        raise OnnxpressError("With --no-verify the model is never run. Leave that out, or --data and --min-agreement.")
    if any(path.exists() and path.resolve().is_relative_to(as_path(output).resolve()) for path in files(model, module)):
        raise OnnxpressError(f"The model lies in the output folder {os.fspath(output)}. Choose another folder.")
    if vendor_runtime and not request.is_for_web:
        raise OnnxpressError("--vendor-runtime copies the browser's runtime. Add --target web, or leave it out.")
    if request.vendor_runtime and request.is_for_web:
        cached_runtime(progress)  # if it cannot be had, say so before the work
    with staged(as_path(output)) as stage:
        return _build(model, module, output, data, request, plans, search_seconds, stage, progress)


def _build(
    model: str,
    module: ModuleRequest | None,
    output: PathLike,
    data: Data | None,
    request: BuildRequest,
    plans: dict[str, SavedPlan],
    search_seconds: float,
    stage: Stage,
    progress: Progress,
) -> BuildResult:
    progress("Loading the model", None)
    source = open_source(dataclasses.replace(request.source(model), module=module))
    if request.is_for_web:
        refuse_too_large(source.size, request.precisions, any_will_do=request.is_auto)
    request.refuse_dropping_the_answer(source.frontend.task)
    if not (is_held := not source.streamed and source.size <= request.held_bytes):
        refuse_what_needs_tuning(request, plans)

    chosen = choose_samples(source.frontend, source.inputs, data, request.column, request.samples)
    source = with_candidates(source, request.labels, chosen)
    split = split_samples(source.frontend, source.inputs, chosen)
    if source.frontend.task.generates and not request.no_verify:
        progress("Letting the original write", None)
        split = continued_split(source, split, for_tuning=is_held)

    job = Job(request, source, split, plans, search_seconds, stage, progress)
    outcome = make_tuned(job) if is_held else make_streamed(job)

    progress("Writing the bundle", None)
    result = build_result(job, outcome, as_path(output), source.frontend.count_truncated(chosen.samples))
    command = f"{request.command(model, as_path(output), data)} {shlex.join(module.words() if module else ())}".strip()
    complete_bundle(job, outcome, result, command)
    return result
