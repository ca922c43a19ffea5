"""`verify`: check a bundle on this machine, or compare any two models."""

from __future__ import annotations

import dataclasses

from onnxpress.arguments import ColumnNames, Names, PathLike, as_columns, as_model_name, as_path, as_providers
from onnxpress.data.reading import Data
from onnxpress.errors import OnnxpressError, check_range, needing_the_full_install
from onnxpress.pipeline.module_arguments import DynamicAxes, Init, Module, as_module, refuse_idle_options
from onnxpress.progress import Progress, silent
from onnxpress.results import Check, VerifyResult
from onnxpress.runtime.bundle import Bundle, open_bundle
from onnxpress.runtime.engines import FUSED, choose_engine
from onnxpress.runtime.verification import check_answers, check_files, none_failed, overall


def verify(
    model: PathLike | Module,
    candidate: PathLike | None = None,
    *,
    task: str | None = None,
    data: Data | None = None,
    column: ColumnNames | None = None,
    samples: int | None = None,
    min_agreement: float | None = None,
    min_overlap: float | None = None,
    vectors: PathLike | None = None,
    browser: bool = False,
    provider: Names = (),
    threads: int | None = None,
    init: Init | None = None,
    weights: PathLike | None = None,
    tokenizer: object = None,
    preprocessor: object = None,
    example_inputs: object = None,
    dynamic_axes: DynamicAxes | None = None,
    output_names: Names | None = None,
    trust_remote_code: bool = False,
    allow_pickle: bool = False,
    progress: Progress = silent,
) -> VerifyResult:
    """Check the bundle `model`, or compare `candidate` with `model`. Both may be anything that `bench` takes.

    A bundle alone is checked by its hashes and its stored answers, without PyTorch. With `data`, its files are also
    compared with its own fp32 file, or with its source if it has none. With `browser`, the stored answers are also
    run in Chromium, on wasm and on WebGPU.
    """
    check_range(min_agreement, "--min-agreement", 0, 1)
    check_range(min_overlap, "--min-overlap", 0, 1)
    if data is None and (min_overlap is not None or vectors is not None):
        raise OnnxpressError("--min-overlap and --vectors need queries and documents. Give them with --data.")
    if browser and candidate is not None:
        raise OnnxpressError("--browser runs one bundle's stored answers. Give it the bundle alone.")
    if candidate is None and data is None and (min_agreement is not None or samples is not None or column):
        raise OnnxpressError("--min-agreement, --samples and --column need samples. Give some with --data.")
    name, module = as_module(model, init, weights, tokenizer, preprocessor, example_inputs, dynamic_axes, output_names)
    refuse_idle_options(module, [name, *([] if candidate is None else [as_model_name(candidate)])])
    providers, alone = as_providers(provider), VerifyResult(True, (), (), ())
    if candidate is None:
        if as_path(name).is_file():
            raise OnnxpressError(f"{name} is one file. Name a bundle, or two models: onnxpress verify ORIGINAL {name}")
        bundle = open_bundle(as_path(name))
        alone = _check_alone(bundle, providers, threads, browser, data is not None, progress)
        if data is None or not none_failed(alone.checks):
            return alone

    with needing_the_full_install("Comparing two models"):
        from onnxpress.export.source import SourceOptions
        from onnxpress.pipeline.comparing import Terms, compare_two, compare_with_own_reference

    options = SourceOptions(
        name, task=task, trust_remote_code=trust_remote_code, allow_pickle=allow_pickle, module=module
    )
    stored = None if vectors is None else as_path(vectors)
    terms = Terms(data, as_columns(column), samples, min_agreement, providers, threads, min_overlap, stored)
    if candidate is not None:
        return compare_two(options, as_model_name(candidate), terms, progress)
    compared = compare_with_own_reference(options, bundle, terms, progress)
    checks, notes = (*alone.checks, *compared.checks), (*compared.notes, *alone.notes)
    return VerifyResult(alone.passed and compared.passed, checks, compared.comparisons, notes, alone.browser)


def _check_alone(
    bundle: Bundle, providers: tuple[str, ...], threads: int | None, browser: bool, has_data: bool, progress: Progress
) -> VerifyResult:
    progress("Checking the bundle", None)
    checks, web = check_files(bundle), VerifyResult(True, (), (), ())
    if none_failed(checks):
        fused = [name for name in bundle.manifest.models if choose_engine(bundle, name, providers, None).name == FUSED]
        checks += check_answers(bundle, providers, threads, fused)
        if browser:
            with needing_the_full_install("--browser"):
                from onnxpress.web.verification import check_in_browser

            web = check_in_browser(bundle, threads, progress)
    unchecked = [precision for precision, model in bundle.manifest.models.items() if model.passed is None]
    verdicts = [none_failed(checks), web.passed]
    if unchecked and not has_data:
        way_out = f"compare it now with `onnxpress verify ORIGINAL {bundle.folder} --data FILE`"
        checks.append(Check(f"{', '.join(unchecked)} when built", None, note=f"it was not checked; {way_out}"))
        verdicts.append(None)
    return dataclasses.replace(web, passed=overall(verdicts), checks=(*checks, *web.checks))
