"""Add the fused engine's programs to a file that passed its checks, and keep them only if they pass too."""

from __future__ import annotations

import dataclasses
import functools

import onnx_ir as ir

from onnxpress.compression.fusing.writing import why_not_fusable, write_fused
from onnxpress.errors import OnnxpressError, first_line
from onnxpress.evaluation.engines import against_the_file
from onnxpress.evaluation.evaluator import Evaluator
from onnxpress.pipeline.building.artifacts import Artifact
from onnxpress.quantization.plan import Plan
from onnxpress.results import FileReport
from onnxpress.runtime.fused.kernels.compiler import why_unavailable
from onnxpress.runtime.sandbox import Sandbox

_CLEARLY, _TELLING_MILLISECONDS = 1.05, 3.0  # a shorter time, or a smaller gap, may be noise


def with_fused(
    artifact: Artifact, graph: ir.Model, plan: Plan | None, evaluator: Evaluator, sandbox: Sandbox
) -> Artifact:
    """Add fused programs to an evaluated `artifact`, written from `graph` and `plan`, or record why it gets none."""
    report, settings = artifact.report, artifact.goal.settings
    if why_not := why_not_fusable(graph, settings) or _why_not_judged(artifact):
        return artifact.reporting(why_not_fused=why_not)
    try:
        fusing = write_fused(graph, settings, plan, artifact.files)
    except (OnnxpressError, ValueError) as error:  # the file has passed, and is still worth having
        return artifact.reporting(why_not_fused=f"its graph could not be cut into programs ({first_line(error)})")
    if not fusing.files:
        return artifact.reporting(why_not_fused=fusing.why_not)
    try:
        run, file = (
            evaluator.processor.open(artifact.files[0], functools.partial(sandbox.open, is_fused=is_fused))
            for is_fused in (True, False)
        )
        verdict = evaluator.verdict(run, artifact.goal.budget, exact=False)
        artifact = dataclasses.replace(artifact, fused_missed_budget=verdict.missed_budget)
        checks = (*verdict.checks, *against_the_file(evaluator.trials, run, file))
        failures = [f"it failed the check '{check.name}' ({check.note})" for check in checks if check.passed is False]
        if not verdict.fidelity.met:
            failures.insert(0, f"it missed the budget, with {verdict.fidelity.in_words} samples")
    except OnnxpressError as error:
        failures = [f"it failed: {str(error).rstrip('.')}"]
    artifact = dataclasses.replace(artifact, fused_files=fusing.files)
    if failures:
        return _without_fused(artifact, failures[0])
    size = report.size + sum(file.stat().st_size for file in fusing.files)
    path = fusing.files[0].relative_to(fusing.files[0].parents[1]).as_posix()
    fused = FileReport(f"{report.precision} (fused)", path, size, report.passed, verdict.fidelity, checks, (), ())
    artifact = artifact.reporting(fused=fused, fused_layers=(fusing.layers, fusing.all_layers), why_not_fused="")
    return dataclasses.replace(artifact, fused_reference_db=verdict.reference_db)


def unless_slower(artifact: Artifact) -> Artifact:
    """Drop the fused programs if they timed slower than ONNX Runtime, as many short ones between graphs can."""
    if (fused := artifact.report.fused) is None:
        return artifact
    times = [(a.milliseconds, b.milliseconds) for a, b in zip(fused.speeds, artifact.report.speeds, strict=True)]
    if not times or not all(own > _CLEARLY * file and file > _TELLING_MILLISECONDS for own, file in times):
        return artifact
    return _without_fused(artifact, "the kernels were slower, at {:.1f} ms against {:.1f}".format(*times[0]))


def _without_fused(artifact: Artifact, why_not: str) -> Artifact:
    for written in artifact.fused_files:
        written.unlink()
    artifact = artifact.reporting(fused=None, fused_layers=(0, 0), why_not_fused=why_not)
    return dataclasses.replace(artifact, fused_files=(), fused_reference_db=None)


def _why_not_judged(artifact: Artifact) -> str:
    if artifact.report.passed is False:
        return "the file itself did not pass"
    reason = why_unavailable()
    return reason and f"it could not be checked where the bundle was built: {reason}"
