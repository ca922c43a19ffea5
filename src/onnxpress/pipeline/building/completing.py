"""Everything in a bundle besides its ONNX files."""

from __future__ import annotations

import dataclasses
import importlib.metadata
from pathlib import Path

from onnxpress.bundle.card import write_card
from onnxpress.bundle.manifest import Manifest, Model, hash_files, write_manifest
from onnxpress.bundle.references import write_references
from onnxpress.bundle.report import write_report
from onnxpress.bundle.tokenizer_files import settle_tokenizer
from onnxpress.measure.checks import none_failed
from onnxpress.pipeline.building.job import Job, Outcome
from onnxpress.pipeline.building.public import public_origin, public_result
from onnxpress.results import BuildResult, SampleReport
from onnxpress.sources.paths import remove_paths
from onnxpress.verdicts import verdicts_of
from onnxpress.web.folder import complete_web_folder, web_notes
from onnxpress.web.runtime import cached_runtime

_LIBRARIES = (
    "onnxpress",
    "onnx",
    "onnx-ir",
    "onnxruntime",
    "onnxscript",
    "torch",
    "transformers",
    "tokenizers",
    "numpy",
)


def build_result(job: Job, outcome: Outcome, output: Path) -> BuildResult:
    source, files = job.source, tuple(item.report for item in outcome.made)
    verdicts = {none_failed(outcome.checks), *(file.passed for file in files)}
    judged_on = max(file.fidelity.samples if file.fidelity else 0 for file in files)
    for_web = web_notes(source.frontend.task.name, files) if job.request.is_for_web else ()
    return BuildResult(
        output,
        source.name,
        source.frontend.task.name,
        job.request.for_target.name,
        False if False in verdicts else None if None in verdicts else True,
        source.size,
        files,
        outcome.rewrites,
        outcome.checks,
        SampleReport(job.split.origin, outcome.tuned_on, judged_on, job.truncated),
        tuple(filter(None, (*source.notes, *job.split.notes, *outcome.notes, *for_web))),
    )


def complete_bundle(job: Job, outcome: Outcome, whole_result: BuildResult, command: str) -> None:
    folder, source, request, made = job.stage.bundle, job.source, job.request, outcome.made
    result = public_result(whole_result, source)  # all that the writers below get to see
    source.save_files(folder)
    remove_paths(folder)
    if request.is_for_web:
        runtime = cached_runtime() if request.vendor_runtime else None
        complete_web_folder(folder, result, source.frontend.feeder.text_settings, runtime)
    write_references(folder, outcome.references)
    text = source.frontend.feeder.text_settings
    if text is not None:
        is_fixed = any(spec.name == "input_ids" and spec.shape[1:] == (text.max_length,) for spec in source.inputs)
        settle_tokenizer(folder, text, [spec.name for spec in source.inputs], is_fixed)
    write_card(folder, result, source.revision, source.licence(), text, source.inputs)
    write_report(folder, result, command, {item.report.precision: item.moved for item in made})
    verdicts = verdicts_of(result)
    models = {
        item.report.precision: Model(
            item.report.path, item.plan.budget, item.reference_db, verdicts[item.report.precision]
        )
        for item in made
    }
    plans = {
        item.report.precision: dataclasses.asdict(item.plan) | {"origin": public_origin(item.plan.origin)}
        for item in made
    }
    manifest = Manifest(
        result.source,
        source.revision,
        result.task,
        result.target,
        text,
        models,
        request.given(),
        plans,
        {name: value for name, value in dataclasses.asdict(result).items() if name not in ("bundle", "notes")},
        _versions(),
        hash_files(folder),
    )
    write_manifest(folder, manifest)


def _versions() -> dict[str, str]:
    installed = ((name, found) for name in _LIBRARIES for found in importlib.metadata.distributions(name=name))
    return {name: found.version for name, found in installed}
