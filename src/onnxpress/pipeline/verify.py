"""`verify`: a bundle on this machine, or any two models against each other."""

from __future__ import annotations

import dataclasses
import os
from collections.abc import Mapping
from pathlib import Path

from onnxpress.bundle.reading import Bundle, open_bundle
from onnxpress.errors import OnnxpressError
from onnxpress.measure.checks import none_failed, only_outputs
from onnxpress.measure.fidelity import Examiner, Judge
from onnxpress.measure.memory import held_bytes, total_memory
from onnxpress.pipeline.arguments import Names, PathLike, as_names, as_path, check_range
from onnxpress.pipeline.browser_checks import BrowserReport, check_in_browser
from onnxpress.pipeline.bundle_checks import check_answers, check_files
from onnxpress.pipeline.continuing import with_continuations
from onnxpress.pipeline.module_arguments import (
    DynamicAxes,
    Init,
    Module,
    as_module,
    for_other_model,
    refuse_idle_options,
)
from onnxpress.pipeline.sampling import choose_samples
from onnxpress.pipeline.subjects import Subject, bundle_files, bundle_of, like_bundle, open_subject
from onnxpress.precisions import FOUR_BIT_LEEWAY, find_precision
from onnxpress.progress import Progress, silent
from onnxpress.results import Check, Comparison, VerifyResult
from onnxpress.samples.reading import Data
from onnxpress.samples.sample import Kind
from onnxpress.sources.source import SourceRequest


def verify(
    model: PathLike | Module,
    candidate: PathLike | None = None,
    *,
    task: str | None = None,
    data: Data | None = None,
    columns: Mapping[str, str] | None = None,
    samples: int | None = None,
    min_agreement: float | None = None,
    browser: bool = False,
    providers: Names = (),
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
    if candidate is None and data is None and min_agreement is not None:
        raise OnnxpressError("--min-agreement needs samples to measure on. Give some with --data.")
    checks: list[Check] = []
    model, module = as_module(model, init, weights, tokenizer, preprocessor, example_inputs, dynamic_axes, output_names)
    web = BrowserReport()
    names = [os.fspath(model)] if candidate is None else [os.fspath(candidate), os.fspath(model)]
    refuse_idle_options(module, names)
    bundle = open_bundle(Path(names[0])) if candidate is None else next(filter(None, map(bundle_of, names)), None)
    if candidate is None and bundle is not None:
        progress("Checking the bundle", None)
        checks = check_files(bundle)
        if none_failed(checks):
            checks += check_answers(bundle, as_names(providers), threads)
            web = check_in_browser(bundle, threads, progress) if browser else web
        if data is None and (unchecked := [name for name, m in bundle.manifest.models.items() if m.passed is None]):
            way_out = f"compare it now with `onnxpress verify ORIGINAL {bundle.folder}`"
            checks.append(Check(f"{', '.join(unchecked)} when built", False, note=f"it was not checked; {way_out}"))
        if data is None or not none_failed(checks):
            return VerifyResult(none_failed(checks) and web.passed, (*checks, *web.checks), (), web.notes, web.runs)

    progress("Loading the models", None)
    request = SourceRequest(model, task, trust_remote_code=trust_remote_code, allow_pickle=allow_pickle, module=module)
    request = dataclasses.replace(request, held_bytes=held_bytes(total_memory()))
    reference = open_subject(_reference_request(request, bundle, alone=candidate is None))
    others = [
        name for name in bundle_files(os.fspath(candidate or as_path(model))) if candidate or name != reference.name
    ]
    request = dataclasses.replace(request, module=for_other_model(module))
    subjects = [open_subject(like_bundle(dataclasses.replace(request, model=name), bundle)) for name in others]
    # A bundle knows the user's names for the labels.
    frontends = [*([bundle.frontend()] if bundle else []), *(subject.frontend for subject in (reference, *subjects))]
    frontend = next((item for item in frontends if item.task.kind is not Kind.FEED), reference.frontend)
    chosen = choose_samples(frontend, reference.inputs, data, columns, samples)

    progress(f"Running {reference.name}", None)
    # Only outputs that every model has can be compared.
    shared = set(reference.outputs).intersection(*(subject.outputs for subject in subjects))
    if len({subject.frontend.task.generates for subject in (reference, *subjects)}) > 1:
        raise OnnxpressError("A model that generates can be compared only with a bundle or a checkpoint that does too.")
    if not shared:
        raise OnnxpressError(
            f"The models have no output in common; {reference.name} has {', '.join(reference.outputs)}."
        )
    opened = reference.open((), threads)
    original = only_outputs(opened, shared)
    judge = Judge.of(original, frontend, with_continuations(frontend, opened, chosen.samples))
    examiner = Examiner(original, judge)
    comparisons = []
    for subject in subjects:
        progress(f"Running {subject.name}", None)
        run = only_outputs(subject.open(as_names(providers), threads), shared)
        usual = frontend.task.default_budget(len(chosen.samples), _leeway(subject, bundle))
        budget = usual if min_agreement is None else min_agreement
        answers = judge.answers(run)
        fidelity = dataclasses.replace(judge.fidelity(answers, budget), score=examiner.score(run, answers))
        comparisons.append(Comparison(reference.name, subject.name, fidelity.met, fidelity))
    cut = frontend.count_truncated(chosen.samples)
    notes = [
        f"Samples: {len(chosen.samples)}, {chosen.origin}{f'; {cut} truncated' if cut else ''}.",
        *chosen.notes,
        examiner.note,
        *web.notes,
    ]
    passed = web.passed and all(comparison.passed for comparison in comparisons)
    return VerifyResult(passed, (*checks, *web.checks), tuple(comparisons), tuple(filter(None, notes)), web.runs)


def _reference_request(request: SourceRequest, bundle: Bundle | None, alone: bool) -> SourceRequest:
    if bundle is None or not alone:
        return like_bundle(request, bundle)
    manifest = bundle.manifest
    if "fp32" in manifest.models and len(manifest.models) > 1:
        return dataclasses.replace(request, model=str(bundle.model_path("fp32")))
    if manifest.revision is None:
        raise OnnxpressError(
            f"{bundle.folder} has no fp32 file to compare with, and its source {manifest.source} was not on the Hub. "
            f"Name the original: onnxpress verify ORIGINAL {bundle.folder} --data ..."
        )
    return like_bundle(dataclasses.replace(request, model=manifest.source, revision=manifest.revision), bundle)


def _leeway(subject: Subject, bundle: Bundle | None) -> float:
    """A bundle's four-bit file is held to the looser default that it was built to."""
    four_bits = [name for name in bundle.manifest.models if find_precision(name).scheme == "int4"] if bundle else []
    return FOUR_BIT_LEEWAY if bundle and any(subject.model == bundle.model_path(name) for name in four_bits) else 1
