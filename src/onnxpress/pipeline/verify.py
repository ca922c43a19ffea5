"""`verify`: a bundle on this machine, or any two models against each other."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Mapping
from pathlib import Path

from onnxpress.bundle.manifest import file_hash
from onnxpress.bundle.reading import Bundle, open_bundle
from onnxpress.errors import OnnxpressError
from onnxpress.measure.checks import none_failed, only_outputs
from onnxpress.measure.fidelity import Examiner, Judge
from onnxpress.measure.session import Session, UnloadableError
from onnxpress.pipeline.arguments import Names, PathLike, as_names, as_path, check_range
from onnxpress.pipeline.browser_checks import BrowserReport, check_in_browser
from onnxpress.pipeline.sampling import choose_samples
from onnxpress.pipeline.stored_answers import StoredAnswers
from onnxpress.pipeline.subjects import Subject, bundle_files, is_bundle, open_subject
from onnxpress.precisions import FOUR_BIT_LEEWAY, find_precision
from onnxpress.progress import Progress, silent
from onnxpress.results import Check, Comparison, VerifyResult
from onnxpress.samples.reading import Data
from onnxpress.samples.sample import Kind
from onnxpress.sources.source import SourceRequest
from onnxpress.web.folder import PAGE, SCRIPTS

_PAGES = ("README.md", "report.html", PAGE)  # a user may edit or remove these, and the page's scripts


def verify(
    model: PathLike,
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
    web = BrowserReport()
    names = [os.fspath(model)] if candidate is None else [os.fspath(candidate), os.fspath(model)]
    bundle = next((open_bundle(Path(name)) for name in names if candidate is None or is_bundle(Path(name))), None)
    if candidate is None and bundle is not None:
        progress("Checking the bundle", None)
        checks = _check_files(bundle)
        if none_failed(checks):
            checks += _check_answers(bundle, as_names(providers), threads)
            web = check_in_browser(bundle, threads, progress) if browser else web
        if data is None or not none_failed(checks):
            return VerifyResult(none_failed(checks) and web.passed, (*checks, *web.checks), (), web.notes, web.runs)

    progress("Loading the models", None)
    request = SourceRequest(os.fspath(model), task, trust_remote_code=trust_remote_code, allow_pickle=allow_pickle)
    reference = open_subject(_reference_request(request, bundle, alone=candidate is None))
    others = [
        name for name in bundle_files(os.fspath(candidate or as_path(model))) if candidate or name != reference.name
    ]
    subjects = [open_subject(_like(dataclasses.replace(request, model=name), bundle)) for name in others]
    # A bundle knows the user's names for the labels.
    frontends = [*([bundle.frontend()] if bundle else []), *(subject.frontend for subject in (reference, *subjects))]
    frontend = next((item for item in frontends if item.task.kind is not Kind.FEED), reference.frontend)
    chosen = choose_samples(frontend, reference.inputs, data, columns, samples)

    progress(f"Running {reference.name}", None)
    # Only outputs that every model has can be compared.
    shared = set(reference.outputs).intersection(*(subject.outputs for subject in subjects))
    if not shared:
        raise OnnxpressError(
            f"The models have no output in common; {reference.name} has {', '.join(reference.outputs)}."
        )
    original = only_outputs(reference.open((), threads), shared)
    judge = Judge.of(original, frontend, chosen.samples)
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
        return _like(request, bundle)
    manifest = bundle.manifest
    if "fp32" in manifest.models and len(manifest.models) > 1:
        return dataclasses.replace(request, model=str(bundle.model_path("fp32")))
    if manifest.revision is None:
        raise OnnxpressError(
            f"{bundle.folder} has no fp32 file to compare with, and its source {manifest.source} was not on the Hub. "
            f"Name the original: onnxpress verify ORIGINAL {bundle.folder} --data ..."
        )
    return _like(dataclasses.replace(request, model=manifest.source, revision=manifest.revision), bundle)


def _like(request: SourceRequest, bundle: Bundle | None) -> SourceRequest:
    """A checkpoint is read with the task and the pooling that the bundle was built with."""
    if bundle is None or request.model.lower().endswith(".onnx"):
        return request
    return dataclasses.replace(
        request, task=request.task or bundle.manifest.task, pooling=bundle.manifest.options.get("pooling")
    )


def _leeway(subject: Subject, bundle: Bundle | None) -> float:
    """A bundle's four-bit file is held to the looser default that it was built to."""
    four_bits = [name for name in bundle.manifest.models if find_precision(name).scheme == "int4"] if bundle else []
    return FOUR_BIT_LEEWAY if bundle and any(subject.model == bundle.model_path(name) for name in four_bits) else 1


def _check_files(bundle: Bundle) -> list[Check]:
    hashes = {
        name: digest
        for name, digest in bundle.manifest.hashes.items()
        if name not in _PAGES and name.rpartition("/")[0] != SCRIPTS
    }
    faults = [
        Check(
            name, False, note=f"it {'has changed' if path.is_file() else 'is missing'}; copy or build the bundle again"
        )
        for name, digest in hashes.items()
        if not (path := bundle.folder / name).is_file() or file_hash(path) != digest
    ]
    return faults or [Check(f"hashes of {len(hashes)} files", True)]


def _check_answers(bundle: Bundle, providers: tuple[str, ...], threads: int | None) -> list[Check]:
    stored, checks = StoredAnswers(bundle), []
    for precision, model in bundle.manifest.models.items():
        try:
            run = stored.runner(precision, functools.partial(Session, providers=providers, threads=threads))
        except UnloadableError as error:
            checks.append(Check(stored.name(precision), False, note=str(error)))
            continue
        checks.append(stored.check(precision, run))
        if model.passed is False:
            checks.append(Check(f"{precision} when built", False, note="it fell short then; report.html says how"))
    return checks
