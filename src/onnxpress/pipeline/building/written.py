"""Write one precision's files into the bundle, and report on them."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from onnxpress.bundle.manifest import file_hash
from onnxpress.graph.parts import drafts
from onnxpress.graph.writing import write
from onnxpress.measure.checks import ONLY_RANDOM_INPUTS, none_failed
from onnxpress.measure.decoding import open_model
from onnxpress.measure.isolation import Sandbox
from onnxpress.measure.made_up import MADE_UP
from onnxpress.measure.providers import UnloadableError
from onnxpress.pipeline.building.job import Job, Made
from onnxpress.pipeline.building.judging import Jury, Verdict
from onnxpress.pipeline.building.saved_plans import SavedPlan
from onnxpress.precisions import FP32, Precision
from onnxpress.results import Check, FileReport, WeightReport
from onnxpress.tuning.tuner import Recipe


@dataclass(frozen=True)
class Written:
    job: Job
    precision: Precision
    path: Path  # of an encoder and a decoder, the decoder's
    files: tuple[Path, ...]
    size: int
    weights: tuple[WeightReport, ...]

    def judged(self, jury: Jury, sandbox: Sandbox, graph_checked: bool = True) -> Verdict | Check:
        try:
            run = open_model(self.path, self.job.source.frontend.task.generates, sandbox.open)
            return jury.verdict(run, self.job.budget(self.precision), self.precision is FP32, graph_checked)
        except UnloadableError as error:
            return Check("loading and running", False, note=str(error))

    def made(self, verdict: Verdict | Check, recipe: Recipe, samples: str) -> Made:
        """In place of a verdict, a check says why there is none. `samples` is the fingerprint of calibration's."""
        job, digest = self.job, "+".join(map(file_hash, self.files))
        plan = SavedPlan(recipe, job.budget(self.precision), samples, job.split.origin, digest)
        checks = (*(verdict.checks if isinstance(verdict, Verdict) else [verdict]), *self._own_checks(digest))
        path, passed = self.path.relative_to(job.stage.bundle).as_posix(), None if none_failed(checks) else False
        report = FileReport(self.precision.name, path, self.size, passed, None, checks, (), self.weights)
        if not isinstance(verdict, Verdict):
            return Made(report, plan, self.files)
        report = dataclasses.replace(report, passed=verdict.fidelity.met and passed is None, fidelity=verdict.fidelity)
        if report.passed and job.split.origin == MADE_UP and self.precision is not FP32:
            report = dataclasses.replace(report, passed=None, checks=(*checks, ONLY_RANDOM_INPUTS))
        return Made(report, plan, self.files, verdict.moved, verdict.reference_db)

    def _own_checks(self, digest: str) -> list[Check]:
        checks = []
        if (most := self.job.request.max_size) is not None:
            checks.append(_check(f"at most {most / 1e6:g} MB", self.size <= most, f"it takes {self.size / 1e6:.1f} MB"))
        if saved := self.job.saved_plans.get(self.precision.name):
            why = "the model, the options, a library's version or the processor is not the same"
            checks.append(_check("the same bytes as the plan's", digest == saved.sha256, why))
        return checks


def write_precision(job: Job, precision: Precision, model: ir.Model, weights: tuple[WeightReport, ...]) -> Written:
    most = job.request.settings(precision).target.max_file_bytes
    parts = drafts(model, job.stage.bundle / "onnx" / precision.file_name, most)
    for part in parts:
        write(part, on_share=lambda share: job.progress(f"Writing {precision.name}", share))
    files = tuple(file for part in parts for file in part.files)
    return Written(job, precision, parts[0].path, files, sum(part.size for part in parts), weights)


def _check(name: str, passed: bool, why_not: str) -> Check:
    return Check(name, passed, note="" if passed else why_not)
