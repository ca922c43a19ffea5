"""`verify`: a bundle on this machine, or any two models against each other."""

from __future__ import annotations

import dataclasses

from onnxpress.bundle.reading import Bundle, open_bundle
from onnxpress.errors import OnnxpressError, check_range
from onnxpress.measure.checks import none_failed
from onnxpress.pipeline.arguments import Columns, Names, PathLike, as_columns, as_model_name, as_path, as_providers
from onnxpress.pipeline.module_arguments import (
    DynamicAxes,
    Init,
    Module,
    as_module,
    refuse_idle_options,
)
from onnxpress.pipeline.subjects import bundle_files, first_bundle, like_bundle
from onnxpress.pipeline.verifying.comparing import Terms, compare
from onnxpress.pipeline.verifying.in_browser import BrowserReport, check_in_browser
from onnxpress.pipeline.verifying.stored_files import check_answers, check_files
from onnxpress.progress import Progress, silent
from onnxpress.results import Check, VerifyResult
from onnxpress.samples.reading import Data
from onnxpress.sources.source import SourceRequest


def verify(
    model: PathLike | Module,
    candidate: PathLike | None = None,
    *,
    task: str | None = None,
    data: Data | None = None,
    column: Columns | None = None,
    samples: int | None = None,
    min_agreement: float | None = None,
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
    """Check the bundle `model`, or hold `candidate` to `model`; each of those two may be anything that `bench` takes.

    A bundle alone is checked by its hashes and its stored answers, without PyTorch. With `data`, its files are also
    compared with its own fp32 file, or with its source if it has none. With `browser`, the stored answers are also
    run in Chromium, on wasm and on WebGPU.
    """
    check_range(min_agreement, "--min-agreement", 0, 1)
    if browser and candidate is not None:
        raise OnnxpressError("--browser runs one bundle's stored answers. Give it the bundle alone.")
    if candidate is None and data is None and (min_agreement is not None or samples is not None or column):
        raise OnnxpressError("--min-agreement, --samples and --column need samples. Give some with --data.")
    name, module = as_module(model, init, weights, tokenizer, preprocessor, example_inputs, dynamic_axes, output_names)
    request = SourceRequest(name, task, trust_remote_code=trust_remote_code, allow_pickle=allow_pickle, module=module)
    terms = Terms(data, as_columns(column), samples, min_agreement, as_providers(provider), threads)

    if candidate is not None:
        names = [as_model_name(candidate), name]
        refuse_idle_options(module, names)
        bundle = first_bundle(names)
        return compare(like_bundle(request, bundle), bundle_files(names[0]), bundle, terms, progress)

    refuse_idle_options(module, [name])
    if as_path(name).is_file():
        raise OnnxpressError(f"{name} is one file. Name a bundle, or two models: onnxpress verify ORIGINAL {name}")
    bundle = open_bundle(as_path(name))
    alone = _check_alone(bundle, terms, browser, progress)
    if data is None or not none_failed(alone.checks):
        return alone
    reference = _own_reference(request, bundle)
    compared = compare(
        reference, [file for file in bundle_files(name) if file != reference.model], bundle, terms, progress
    )
    passed, notes = alone.passed and compared.passed, (*compared.notes, *alone.notes)
    return dataclasses.replace(
        alone, passed=passed, checks=(*alone.checks, *compared.checks), comparisons=compared.comparisons, notes=notes
    )


def _check_alone(bundle: Bundle, terms: Terms, browser: bool, progress: Progress) -> VerifyResult:
    progress("Checking the bundle", None)
    checks, web = check_files(bundle), BrowserReport()
    if none_failed(checks):
        checks += check_answers(bundle, terms.providers, terms.threads)
        web = check_in_browser(bundle, terms.threads, progress) if browser else web
    unchecked = [precision for precision, model in bundle.manifest.models.items() if model.passed is None]
    if unchecked and terms.data is None:
        way_out = f"compare it now with `onnxpress verify ORIGINAL {bundle.folder} --data FILE`"
        checks.append(Check(f"{', '.join(unchecked)} when built", False, note=f"it was not checked; {way_out}"))
    return VerifyResult(none_failed(checks) and web.passed, (*checks, *web.checks), (), web.notes, web.runs)


def _own_reference(request: SourceRequest, bundle: Bundle) -> SourceRequest:
    """The bundle's fp32 file, or else its source."""
    manifest = bundle.manifest
    if "fp32" in manifest.models and len(manifest.models) > 1:
        return dataclasses.replace(request, model=str(bundle.model_path("fp32")))
    if manifest.revision is None:
        raise OnnxpressError(
            f"{bundle.folder} has no fp32 file to compare with, and its source was not on the Hub. "
            f"Name the original: onnxpress verify ORIGINAL {bundle.folder} --data ..."
        )
    return like_bundle(dataclasses.replace(request, model=manifest.source, revision=manifest.revision), bundle)
