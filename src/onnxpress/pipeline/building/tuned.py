"""Make a bundle's ONNX files from a model that fits in memory, one precision at a time: tune, write, judge."""

from __future__ import annotations

import dataclasses
import functools

import onnx_ir as ir

from onnxpress.errors import OnnxpressError
from onnxpress.measure.decoding import open_model
from onnxpress.measure.fidelity import Judge
from onnxpress.measure.session import Session
from onnxpress.pipeline.building.choosing import fastest
from onnxpress.pipeline.building.job import Job, Made, Outcome
from onnxpress.pipeline.building.judging import Jury
from onnxpress.pipeline.building.saved_plans import SavedPlan
from onnxpress.pipeline.building.written import write_precision
from onnxpress.pipeline.rewriting import Rewritten, fp32_checker, rewrite_checked, rewriting_context
from onnxpress.pipeline.sampling import fingerprint
from onnxpress.pipeline.trials import original_runner, source_trials
from onnxpress.precisions import FP32, Precision
from onnxpress.targets import Target
from onnxpress.tuning.finishing import finished
from onnxpress.tuning.tuner import Goal, Tuned, Tuner
from onnxpress.tuning.workbench import Workbench

_BLAMED = 5


def make_tuned(job: Job) -> Outcome:
    maker, request = _Maker(job), job.request
    made: list[Made] = []
    for precision in request.precisions:
        # For auto, the ones after the first two are smaller or closer, but faster only a token at a time.
        may_be_faster = len(made) < 2 or (job.source.frontend.task.generates and precision.scheme is not None)
        if not request.is_auto or may_be_faster or not any(item.report.passed for item in made):
            made.append(maker.make(precision))
    notes: list[str] = []
    if request.is_auto:
        chosen, notes = fastest(made)
        for file in (file for item in made if item is not chosen for file in item.files):
            file.unlink()
        made = [chosen]
    rewritten = list(maker.rewritten.values())
    checks = tuple(check for item in rewritten for check in item.checks)
    jury = maker.jury
    return Outcome(
        made, rewritten[0].reports, checks, jury.references.expected, job.split.tuned_on, [jury.examiner.note, *notes]
    )


class _Maker:
    def __init__(self, job: Job) -> None:
        export = job.export()
        self._job, self._graph = job, export.graph
        frontend, split = job.source.frontend, job.split
        job.progress("Running the original", None)
        original = original_runner(job.source, job.request.outputs, Session)
        self._trials = source_trials(job.source, export, original)
        self.jury = Jury(original, frontend, split.held_out, split.references, self._trials)
        self._steering = Judge.of(original, frontend, split.steering)
        self._unlike = Judge.of(original, frontend, split.unlike) if split.unlike else None
        self._fingerprint = fingerprint(frontend, split.calibration)
        self.rewritten: dict[Target, Rewritten] = {}  # a browser's two engines each get a graph of their own
        self._tuner = functools.cache(self._new_tuner)

    def make(self, precision: Precision) -> Made:
        job = self._job
        settings, saved = job.request.settings(precision), job.saved_plans.get(precision.name)
        tuner = self._tuner(settings.target)
        if saved is not None:
            self._refuse_other_samples(saved, precision)
            proposals = iter([tuner.replay(settings, saved.recipe)])
        else:
            proposals = tuner.proposals(Goal(settings, job.budget(precision), job.request.max_size, job.search_seconds))
        # All that tuning learns from the judging samples is that a plan missed.
        for misses, tuned in enumerate(proposals):
            made = self._write(tuner, tuned, precision, misses)
            if made.report.fidelity and made.report.fidelity.met:
                break
        job.progress(f"Timing {precision.name}", None)
        run = open_model(job.stage.bundle / made.report.path, job.source.frontend.task.generates, Session)
        return dataclasses.replace(made, report=dataclasses.replace(made.report, speeds=self.jury.speeds(run)))

    def _new_tuner(self, target: Target) -> Tuner:
        job, generates = self._job, self._job.source.frontend.task.generates
        bench = Workbench(job.stage.scratch, target, generates)
        context = rewriting_context(target, job.request.keep_padding, generates)
        self.rewritten[target] = rewrite_checked(self._graph, context, fp32_checker(bench, self._trials), job.progress)
        calibration = () if job.request.no_calibration else job.split.calibration
        return Tuner(self.rewritten[target].model, bench, calibration, self._steering, self._unlike, job.progress)

    def _refuse_other_samples(self, saved: SavedPlan, precision: Precision) -> None:
        if saved.samples not in ("", self._fingerprint) and (
            saved.recipe.calibrated or saved.recipe.static or precision.half
        ):
            way_out = "Leave out --data" if saved.origin == "built-in" else "Give the same --data"
            raise OnnxpressError(
                f"The plan was calibrated on other samples ({saved.origin}). {way_out}, or build without --plan."
            )

    def _write(self, tuner: Tuner, tuned: Tuned, precision: Precision, earlier_misses: int) -> Made:
        def find_overflows(lowered: ir.Model) -> set[str]:
            return tuner.bench.overflows(lowered, tuner.feeds("Measuring ranges for fp16"))

        job, saved = self._job, self._job.saved_plans.get(precision.name)
        measure = None if saved and not saved.samples else find_overflows  # a streamed build measured nothing
        model, weights = finished(tuned.graph, job.request.settings(precision), tuned.plan, measure)
        weights = tuple(dataclasses.replace(weight, db=tuned.layer_db.get(weight.name)) for weight in weights)
        written = write_precision(job, precision, model, weights)
        job.progress(f"Checking {precision.name}", None)
        run = open_model(written.path, job.source.frontend.task.generates, Session)
        verdict = self.jury.verdict(run, job.budget(precision), exact=precision is FP32)
        made, notes = written.made(verdict, tuned.recipe, self._fingerprint), tuned.notes
        if earlier_misses:
            notes += (f"This is plan {earlier_misses + 1}: the judging samples failed each faster one.",)
        to_blame = () if verdict.fidelity.met else tuned.ranking[:_BLAMED]
        return dataclasses.replace(made, report=dataclasses.replace(made.report, notes=notes, to_blame=to_blame))
