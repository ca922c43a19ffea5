"""`build`: turn a model into a bundle, which is a folder of compressed and checked ONNX files."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Mapping
from pathlib import Path

from onnxpress.arguments import (
    ColumnNames,
    Names,
    PathLike,
    as_bytes,
    as_columns,
    as_names,
    as_path,
    as_patterns,
    as_tokens,
)
from onnxpress.bundle.staging import staged
from onnxpress.data.reading import Data
from onnxpress.data.texts import every_text
from onnxpress.errors import OnnxpressError
from onnxpress.evaluation.threads import limited_threads
from onnxpress.export.checkpoints.prompts import read_prompt
from onnxpress.export.opening import open_source
from onnxpress.export.vocabulary.trimming import with_trimmed_vocabulary
from onnxpress.pipeline.building.completing import build_result, complete_bundle, write_whole_manifest
from onnxpress.pipeline.building.exporting import export_original, refuse_impossible_size
from onnxpress.pipeline.building.in_memory import build_in_memory
from onnxpress.pipeline.building.job import resolve
from onnxpress.pipeline.building.library_check import checked_against_library
from onnxpress.pipeline.building.options import BuildOptions
from onnxpress.pipeline.building.port_cases import write_port_cases
from onnxpress.pipeline.building.saved_plans import read_plans
from onnxpress.pipeline.building.streamed import build_streamed
from onnxpress.pipeline.module_arguments import DynamicAxes, Init, Module, as_module, as_prompts, files
from onnxpress.progress import Progress, Steps, silent
from onnxpress.results import BuildResult
from onnxpress.runtime.references import write_references
from onnxpress.runtime.sample import Kind
from onnxpress.web.runtime import cached_runtime

_STEPS_BESIDE_FILES = 5  # load, export, rewrite, compare with the library, and write the bundle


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
    prompts: str | Mapping[str, str] | None = None,
    prompt_name: str | None = None,
    language: str | None = None,
    max_length: int | None = None,
    trim_vocabulary: bool = False,
    opset: int | None = None,
    outputs: Names | None = None,
    keep_padding: bool = False,
    drop_padding: bool = False,
    exclude: Names = (),
    block_size: int | None = None,
    data: Data | None = None,
    column: ColumnNames | None = None,
    samples: int | None = None,
    prune: bool = False,
    prune_seconds: float = BuildOptions.prune_seconds,
    calibration: bool = True,
    min_agreement: float | None = None,
    min_overlap: float | None = None,
    max_size: int | str | None = None,
    search_seconds: float = BuildOptions.search_seconds,
    plan: PathLike | None = None,
    verify: bool = True,
    max_memory: int | str | None = None,
    threads: int | None = None,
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
    options = BuildOptions(
        task=task,
        precision=None if precision is None else as_names(precision),
        target=target,
        revision=revision,
        pooling=pooling,
        labels=None if labels is None else as_names(labels),
        prompt=None if prompt is None else read_prompt(prompt),
        score_tokens=None if score_tokens is None else as_tokens(score_tokens),
        score_temperature=score_temperature,
        prompts=None if prompts is None else as_prompts(prompts),
        prompt_name=prompt_name,
        language=language,
        max_length=max_length,
        trim_vocabulary=trim_vocabulary,
        opset=opset,
        outputs=None if outputs is None else as_names(outputs),
        keep_padding=keep_padding,
        drop_padding=drop_padding,
        exclude=as_patterns(exclude) or None,
        block_size=block_size,
        column=as_columns(column) or None,
        samples=samples,
        prune=prune,
        no_calibration=not calibration,
        min_agreement=min_agreement,
        min_overlap=min_overlap,
        max_size=None if max_size is None else as_bytes(max_size, "--max-size"),
        no_verify=not verify,
        max_memory=None if max_memory is None else as_bytes(max_memory, "--max-memory"),
        vendor_runtime=vendor_runtime,
        trust_remote_code=trust_remote_code,
        allow_pickle=allow_pickle,
        threads=threads,
        search_seconds=search_seconds,
        prune_seconds=prune_seconds,
    )
    options, plans = (options, {}) if plan is None else read_plans(as_path(plan), model, options)
    if vendor_runtime and not options.is_for_web:  # a saved plan's --vendor-runtime is ignored off the web target
        raise OnnxpressError("--vendor-runtime copies the browser's runtime. Add --target web, or leave it out.")
    folder = as_path(output)
    _refuse_early(options, data, files(model, module), folder)
    if options.vendor_runtime and options.is_for_web:
        cached_runtime(progress)  # fail before the long work if the runtime is unavailable

    steps = Steps(progress, _STEPS_BESIDE_FILES + len(options.precisions))
    with staged(folder) as stage, contextlib.ExitStack() as stack:
        steps("Loading the model", None)
        source = open_source(options.source(model, module), stage.bundle)
        stack.enter_context(limited_threads(threads))  # only now is PyTorch imported, if the model needs it
        if options.trim_vocabulary and data is not None:
            steps("Trimming the vocabulary", None)
            data = list(data) if isinstance(data, Iterator) else data  # it is read twice
            source = with_trimmed_vocabulary(
                source, stage.bundle, every_text(data, options.column or {}, source.processor)
            )
        job = resolve(options, plans, source, data, steps)
        steps.advance()
        steps("Exporting", None)
        original = export_original(job)
        refuse_impossible_size(job, original)
        steps.advance()
        outcome = (build_streamed if job.why_streamed else build_in_memory)(job, original, stage, steps)
        result = build_result(job, outcome, folder)
        write_references(stage.bundle, outcome.references)
        write_whole_manifest(stage.bundle, job, outcome, result)  # so that `load` can open the bundle
        steps.advance()
        if verify and source.processor.task.kind is not Kind.FEED:
            steps("Comparing with the model's own library", None)
            result = checked_against_library(result, original, stage.bundle, threads)
        steps.advance()
        steps("Writing the bundle", None)
        write_port_cases(stage.bundle, job, result)
        complete_bundle(stage.bundle, job, outcome, result, options.command(source, data is not None, module))
    return result


def _refuse_early(options: BuildOptions, data: Data | None, model_files: list[Path], output: Path) -> None:
    """Raise for the mistakes in the arguments that can be detected before the model is loaded."""
    if isinstance(data, str | os.PathLike) and not as_path(data).exists():
        raise OnnxpressError(f"The data file {os.fspath(data)} does not exist. Check the path given to --data.")
    if options.prune and (data is None or options.no_verify):
        raise OnnxpressError(
            "--prune fits the model to your data, and has to run it. Give a few thousand rows with --data (they need "
            "no labels), and leave out --no-verify."
        )
    if options.trim_vocabulary and data is None:
        raise OnnxpressError("--trim-vocabulary keeps the alphabets of your texts. Give some with --data.")
    has_samples = data is not None and not options.trim_vocabulary
    if options.no_verify and (has_samples or options.min_agreement is not None or options.min_overlap is not None):
        raise OnnxpressError("With --no-verify the model is never run. Leave that out, or --data and the budget.")
    if any(path.exists() and path.resolve().is_relative_to(output.resolve()) for path in model_files):
        raise OnnxpressError(f"The model lies in the output folder {output}. Choose another folder.")
