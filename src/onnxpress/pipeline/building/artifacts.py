"""One precision's files in the bundle: writing them, evaluating them, and the report on them."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnxpress.compression.tuner import Goal, SavedPlan
from onnxpress.evaluation.checks import ONLY_RANDOM_INPUTS
from onnxpress.evaluation.dummy_inputs import DUMMY
from onnxpress.evaluation.evaluator import Evaluator, MovedSample, moves_with_batch
from onnxpress.graph.parts import drafts
from onnxpress.graph.writing import write
from onnxpress.precisions import FP32
from onnxpress.progress import Progress
from onnxpress.results import Check, FileReport, RewriteReport, WeightReport
from onnxpress.runtime.answer import Answer
from onnxpress.runtime.manifest import file_hash
from onnxpress.runtime.providers import UnloadableError
from onnxpress.runtime.sandbox import Sandbox
from onnxpress.runtime.shape_limits import ShapeLimit
from onnxpress.runtime.verification import none_failed
from onnxpress.targets import CPU

_NOT_RUN = "the file was not run when it was built, and the kernels are never used unchecked"


@dataclass(frozen=True)
class Artifact:
    goal: Goal
    files: tuple[Path, ...]  # the main file comes first; for an encoder-decoder, that is the decoder's
    report: FileReport
    plan: SavedPlan
    moved: tuple[MovedSample, ...] = ()
    reference_db: float | None = None
    fused_files: tuple[Path, ...] = ()
    fused_reference_db: float | None = None
    fused_missed_budget: bool = False

    @property
    def depends_on_batch(self) -> bool:
        """Whether a quantized answer may vary with its batch. Only the cpu target can keep padding out of its sums."""
        settings = self.goal.settings
        return settings.precision.scheme is not None and (
            settings.target is not CPU or any(moves_with_batch(own.checks) for own in self.report.in_each_engine)
        )

    def evaluated(self, evaluator: Evaluator, sandbox: Sandbox, graph_checked: bool = True) -> Artifact:
        is_exact = self.goal.settings.precision is FP32 and not self.report.is_pruned
        try:
            run = evaluator.processor.open(self.files[0], sandbox.open)
            verdict = evaluator.verdict(run, self.goal.budget, is_exact, graph_checked)
        except UnloadableError as error:
            return self.not_evaluated(Check("loading and running", False, note=str(error)))
        checks = (*verdict.checks, *self.report.checks)
        passed: bool | None = verdict.fidelity.met and none_failed(checks)
        if passed and self.plan.origin == DUMMY and not is_exact:
            passed, checks = None, (*checks, ONLY_RANDOM_INPUTS)
        report = dataclasses.replace(self.report, passed=passed, fidelity=verdict.fidelity, checks=checks)
        return dataclasses.replace(self, report=report, moved=verdict.moved, reference_db=verdict.reference_db)

    def not_evaluated(self, why: Check) -> Artifact:
        checks = (why, *self.report.checks)
        return self.reporting(passed=None if none_failed(checks) else False, checks=checks)

    def reporting(self, **fields: Any) -> Artifact:
        return dataclasses.replace(self, report=dataclasses.replace(self.report, **fields))


@dataclass(frozen=True)
class Outcome:
    """The result of an in-memory or a streamed build, from which the manifest and the reports are written."""

    artifacts: Sequence[Artifact]
    rewrites: tuple[RewriteReport, ...]
    checks: tuple[Check, ...]  # of the rewritten fp32 graph
    references: Sequence[Answer]
    tuned_on: int
    notes: Sequence[str]
    limits: tuple[ShapeLimit, ...]


def write_artifact(
    bundle: Path, goal: Goal, model: ir.Model, weights: tuple[WeightReport, ...], plan: SavedPlan, progress: Progress
) -> Artifact:
    """Write one precision's ONNX files, and return them as an unevaluated artifact whose plan has their hash."""
    precision = goal.settings.precision
    parts = drafts(model, bundle / "onnx" / precision.file_name, goal.settings.target.max_file_bytes)
    for part in parts:
        write(part, on_share=lambda share: progress(f"Writing {precision.name}", share))
    files, size = tuple(file for part in parts for file in part.files), sum(part.size for part in parts)
    plan = dataclasses.replace(plan, sha256="+".join(map(file_hash, files)))
    path, checks = parts[0].path.relative_to(bundle).as_posix(), tuple(_own_checks(goal, size, plan.sha256))
    report = FileReport(precision.name, path, size, None, None, checks, (), weights, why_not_fused=_NOT_RUN)
    return Artifact(goal, files, report, plan)


def _own_checks(goal: Goal, size: int, digest: str) -> Iterator[Check]:
    if (most := goal.max_size) is not None:
        yield Check(f"at most {most / 1e6:g} MB", size <= most, note=f"it takes {size / 1e6:.1f} MB" * (size > most))
    if goal.replayed is None:
        return
    name = "the same bytes as the plan's"
    if digest == goal.replayed.sha256:
        yield Check(name, True)
    elif goal.replayed.is_this_version:
        causes = "the model, the options, a library's version, the processor or the number of threads"
        yield Check(name, False, note=f"{causes} is not the same")
    else:
        yield Check(
            name,
            None,
            note="another version of onnxpress wrote its file, so only its decisions were replayed, on today's samples",
        )
