"""Make a bundle's ONNX files, one precision at a time: tune, write, judge."""

from __future__ import annotations

import dataclasses
import functools
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from onnxpress.bundle.manifest import file_hash
from onnxpress.errors import OnnxpressError
from onnxpress.graph.writing import draft, write
from onnxpress.measure.checks import none_failed
from onnxpress.measure.session import Session
from onnxpress.pipeline.build_request import BuildRequest, SavedPlan
from onnxpress.pipeline.judging import Jury, Verdict
from onnxpress.pipeline.sampling import Split, fingerprint
from onnxpress.precisions import FP32, Precision
from onnxpress.progress import Progress
from onnxpress.results import Check, FileReport
from onnxpress.tasks.frontend import Frontend
from onnxpress.tuning.finishing import finished
from onnxpress.tuning.tuner import Goal, Tuned, Tuner
from onnxpress.tuning.workbench import Workbench

_BLAMED = 5


@dataclass(frozen=True)
class Made:
    report: FileReport
    verdict: Verdict
    plan: SavedPlan
    files: tuple[Path, ...]


@dataclass(frozen=True)
class Maker:
    request: BuildRequest
    frontend: Frontend
    split: Split
    bench: Workbench
    tuner: Tuner
    jury: Jury
    bundle: Path
    saved_plans: dict[str, SavedPlan]
    search_seconds: float
    progress: Progress

    def make_all(self) -> tuple[list[Made], list[str]]:
        """The files to keep, and notes on how they were chosen."""
        if not self.request.is_auto:
            return [self._make(precision) for precision in self.request.precisions], []
        tried: list[Made] = []
        for precision in self.request.precisions:
            # The ones after fp32 and int8 are smaller or closer than those, but never faster.
            if len(tried) < 2 or not any(made.report.passed for made in tried):
                tried.append(self._make(precision))
        chosen, notes = _fastest(tried)
        for file in (file for made in tried if made is not chosen for file in made.files):
            file.unlink()
        return [chosen], notes

    @functools.cached_property
    def _fingerprint(self) -> str:
        return fingerprint(self.frontend, self.split.calibration)

    def _make(self, precision: Precision) -> Made:
        settings, saved = self.request.settings(precision), self.saved_plans.get(precision.name)
        budget = self.request.budget(self.frontend.task, precision, len(self.split.held_out))
        if saved is not None:
            self._refuse_other_samples(saved, precision)
            budget = saved.budget if self.request.min_agreement is None else budget
            return self._write(self.tuner.replay(settings, saved.recipe), precision, budget, earlier_misses=0)
        # All that tuning learns from the judging samples is that a plan missed.
        proposals = self.tuner.proposals(Goal(settings, budget, self.request.max_size, self.search_seconds))
        for misses, tuned in enumerate(proposals):
            made = self._write(tuned, precision, budget, misses)
            if made.report.fidelity.met:
                break
        return made

    def _refuse_other_samples(self, saved: SavedPlan, precision: Precision) -> None:
        if saved.samples != self._fingerprint and (saved.recipe.calibrated or precision.half):
            way_out = "Leave out --data" if saved.origin == "built-in" else "Give the same --data"
            raise OnnxpressError(
                f"The plan was calibrated on other samples ({saved.origin}). {way_out}, or build without --plan."
            )

    def _write(self, tuned: Tuned, precision: Precision, budget: float, earlier_misses: int) -> Made:
        def find_overflows(lowered: ir.Model) -> set[str]:
            return self.bench.overflows(lowered, self.tuner.feeds("Measuring ranges for fp16"))

        model, weights = finished(tuned.graph, self.request.settings(precision), tuned.plan, find_overflows)
        file = draft(model, self.bundle / "onnx" / precision.file_name)
        write(file, on_share=lambda share: self.progress(f"Writing {precision.name}", share))
        self.progress(f"Checking {precision.name}", None)
        session, digest = Session(file.path), "+".join(map(file_hash, file.files))
        verdict = self.jury.verdict(session, budget, exact=precision is FP32)
        checks = list(verdict.checks)
        if (most := self.request.max_size) is not None:
            checks.append(_check(f"at most {most / 1e6:g} MB", file.size <= most, f"it takes {file.size / 1e6:.1f} MB"))
        if saved := self.saved_plans.get(precision.name):
            why = "the model, the options, a library's version or the processor is not the same"
            checks.append(_check("the same bytes as the plan's", digest == saved.sha256, why))
        notes = list(tuned.notes)
        if earlier_misses:
            notes.append(f"This is plan {earlier_misses + 1}: the judging samples failed each faster one.")
        self.progress(f"Timing {precision.name}", None)
        report = FileReport(
            precision.name,
            file.path.relative_to(self.bundle).as_posix(),
            file.size,
            verdict.fidelity.met and none_failed(checks),
            verdict.fidelity,
            tuple(checks),
            self.jury.speeds(session),
            tuple(dataclasses.replace(weight, db=tuned.layer_db.get(weight.name)) for weight in weights),
            tuple(notes),
            () if verdict.fidelity.met else tuned.ranking[:_BLAMED],
        )
        plan = SavedPlan(tuned.recipe, budget, self._fingerprint, self.split.origin, digest)
        return Made(report, verdict, plan, file.files)


def _check(name: str, passed: bool, why_not: str) -> Check:
    return Check(name, passed, note="" if passed else why_not)


def _fastest(tried: list[Made]) -> tuple[Made, list[str]]:
    def time(made: Made) -> float:
        return sum(speed.milliseconds for speed in made.report.speeds)

    def why_not(made: Made) -> str:
        failed = next((f"fails '{check.name}'" for check in made.report.checks if check.passed is False), None)
        return "is slower" if made.report.passed else failed or "misses the budget"

    passing = [made for made in tried if made.report.passed]
    sound = [made for made in tried if none_failed(made.report.checks)]
    if passing:
        chosen = min(passing, key=time)
    else:
        chosen = (
            max(sound, key=lambda made: made.report.fidelity.db)
            if sound
            else min(tried, key=lambda made: made.report.size)
        )
    others = "; ".join(f"{made.report.precision} {why_not(made)}" for made in tried if made is not chosen)
    notes = [f"auto chose {chosen.report.precision}{'' if passing else ' as the nearest miss'}: {others}."]
    if time(chosen) > time(tried[0]):
        notes.append(f"That is {time(chosen) / time(tried[0]):.1f} times as slow as fp32, which {why_not(tried[0])}.")
    return chosen, notes
