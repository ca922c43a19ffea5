"""Assemble a build's result, and write the bundle's manifest, model card, report and demo page."""

from __future__ import annotations

import dataclasses
import importlib.metadata
import math
from collections.abc import Sequence
from pathlib import Path

from onnxpress.bundle.card import write_card
from onnxpress.bundle.report import write_report
from onnxpress.export.vocabulary.trimming import can_trim
from onnxpress.pipeline.building.artifacts import Artifact, Outcome
from onnxpress.pipeline.building.job import Job
from onnxpress.pipeline.building.public import public_result
from onnxpress.pipeline.building.saved_plans import as_saved
from onnxpress.precisions import verdicts_of
from onnxpress.results import BuildResult, FileReport, SampleReport
from onnxpress.runtime.manifest import Manifest, ModelEntry, hash_files, write_manifest
from onnxpress.runtime.verification import none_failed, overall
from onnxpress.version import __version__
from onnxpress.web.folder import complete_node_folder, complete_web_folder, web_notes
from onnxpress.web.runtime import cached_runtime

_LIBRARIES = ("onnx", "onnx-ir", "onnxruntime", "onnxscript", "torch", "transformers", "tokenizers", "numpy")


def build_result(job: Job, outcome: Outcome, output: Path) -> BuildResult:
    options, source, split = job.options, job.source, job.split
    files, task = tuple(item.report for item in outcome.artifacts), source.processor.task.name
    tested_on = max(file.fidelity.samples if file.fidelity else 0 for file in files)
    for_web = web_notes(task, files) if options.is_for_web else ()
    return BuildResult(
        output,
        source.name,
        task,
        options.for_target.name,
        overall([none_failed(outcome.checks), *(file.passed for file in files)]),
        source.size,
        files,
        outcome.rewrites,
        outcome.checks,
        SampleReport(split.origin, outcome.tuned_on, tested_on, split.truncated),
        tuple(filter(None, (*source.notes, *split.notes, *outcome.notes, *for_web, _trimming_hint(job, files)))),
        "the original file" if isinstance(source.run, Path) else "PyTorch",
        departures=source.departures,
        input_limits=tuple(limit.text for limit in outcome.limits),
    )


def _trimming_hint(job: Job, files: Sequence[FileReport]) -> str:
    processor = job.source.processor
    shapes = [weight.shape for weight in files[0].weights]
    table = sum(math.prod(shape) for shape in set(shapes) if shape[:1] == (processor.config.get("vocab_size"),))
    share = table / max(sum(map(math.prod, shapes)), 1)
    if job.options.trim_vocabulary or share <= 0.5 or not can_trim(processor.task):
        return ""
    return f"The token table is {share:.0%} of the weights. If it has alphabets that you lack, see --trim-vocabulary."


def complete_bundle(folder: Path, job: Job, outcome: Outcome, whole_result: BuildResult, command: str) -> None:
    options, source = job.options, job.source
    result = public_result(whole_result, source)  # the writers below must not see paths or the user's data
    artifacts, text = {item.report.precision: item for item in outcome.artifacts}, source.processor.text_settings
    if options.is_for_web:
        runtime = cached_runtime() if options.vendor_runtime else None
        complete_web_folder(folder, result, source.processor, runtime)
    elif not options.for_target.on_gpu and source.processor.task.kind.is_text:
        complete_node_folder(folder, result, source.processor)
    write_card(folder, result, source.revision, source.licence(), text, source.inputs)
    write_report(folder, result, command, {name: item.moved for name, item in artifacts.items()})
    write_whole_manifest(folder, job, outcome, result)


def write_whole_manifest(folder: Path, job: Job, outcome: Outcome, result: BuildResult) -> None:
    source = job.source
    artifacts, verdicts = {item.report.precision: item for item in outcome.artifacts}, verdicts_of(result)
    manifest = Manifest(
        result.source,
        source.revision,
        result.task,
        source.processor.text_settings,
        hash_files(folder),
        result.target,
        {file.precision: _entry(artifacts[file.precision], file, verdicts[file.precision]) for file in result.files},
        job.options.given(),
        {name: as_saved(item.plan) for name, item in artifacts.items()},
        {name: value for name, value in dataclasses.asdict(result).items() if name not in ("bundle", "notes")},
        _versions(),
        source.processor.settings,
        outcome.limits,
    )
    write_manifest(folder, manifest)


def _entry(item: Artifact, file: FileReport, passed: bool | None) -> ModelEntry:
    facts = (file.is_pruned, item.depends_on_batch, file.why_not_fused, item.fused_reference_db)
    return ModelEntry(file.path, item.plan.budget, item.reference_db, passed, *facts)


def _versions() -> dict[str, str]:
    installed = ((name, found) for name in _LIBRARIES for found in importlib.metadata.distributions(name=name))
    return {"onnxpress": __version__} | {name: found.version for name, found in installed}
