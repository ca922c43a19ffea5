"""Make a bundle's ONNX files from a model that fits in memory, one precision at a time: tune, write, judge."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator

import onnx_ir as ir

from onnxpress.errors import OnnxpressError
from onnxpress.measure.checks import Trial, make_trial
from onnxpress.measure.decoding import open_model
from onnxpress.measure.fidelity import Judge
from onnxpress.measure.isolation import CrashError, Sandbox
from onnxpress.measure.made_up import MADE_UP
from onnxpress.measure.odd_masks import odd_mask_trials
from onnxpress.measure.session import Session
from onnxpress.pipeline.building.choosing import fastest
from onnxpress.pipeline.building.job import Job, Made, Outcome
from onnxpress.pipeline.building.judging import Jury
from onnxpress.pipeline.building.saved_plans import SavedPlan
from onnxpress.pipeline.building.written import write_precision
from onnxpress.pipeline.rewriting import Rewritten, fp32_checker, rewrite_checked, rewriting_context
from onnxpress.pipeline.sampling import fingerprint
from onnxpress.pipeline.trials import original_runner, source_trials
from onnxpress.precisions import Precision
from onnxpress.quantization.settings import Settings
from onnxpress.results import Check
from onnxpress.samples.sample import Kind
from onnxpress.targets import PORTABLE, Target
from onnxpress.tasks.frontend import Runner
from onnxpress.tuning.finishing import finished
from onnxpress.tuning.tuner import Goal, Recipe, Tuned, Tuner
from onnxpress.tuning.workbench import Workbench

_BLAMED, _GIVEN_FEEDS = 5, 4


def make_tuned(job: Job) -> Outcome:
    with Sandbox() as sandbox:
        return _make_all(_Maker(job, sandbox), job)


def _make_all(maker: _Maker, job: Job) -> Outcome:
    request = job.request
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


def _or_untuned(proposals: Iterator[Tuned], tuner: Tuner, settings: Settings) -> Iterator[Tuned]:
    try:
        yield from proposals
    except CrashError as error:
        yield dataclasses.replace(tuner.replay(settings, Recipe()), notes=(f"Tuning was given up: {error}",))


class _Maker:
    def __init__(self, job: Job, sandbox: Sandbox) -> None:
        export = job.export()
        self._job, self._graph, self._sandbox = job, export.graph, sandbox
        frontend, split = job.source.frontend, job.split
        job.progress("Running the original", None)
        original = original_runner(job.source, job.request.outputs, sandbox.open)
        self._trials = source_trials(job.source, export, original)
        self._graph_trials = self._trials + self._trials_without_a_task(original)
        self.jury = Jury(original, frontend, split.held_out, split.references, self._trials)
        self._steering = Judge.of(original, frontend, split.steering)
        self._unlike = Judge.of(original, frontend, split.unlike) if split.unlike else None
        self._fingerprint = fingerprint(frontend, split.calibration)
        self.rewritten: dict[Target, Rewritten] = {}  # a browser's two engines each get a graph of their own
        self._tuner = functools.cache(self._new_tuner)

    def _trials_without_a_task(self, original: Runner) -> list[Trial]:
        """No tokenizer vouches for the masks, so the rewrites are also checked on the user's own and on odd ones."""
        source, split = self._job.source, self._job.split
        if source.frontend.task.kind is not Kind.FEED:
            return []
        paddings, bench = source.frontend.paddings, Workbench(self._job.stage.scratch, self._sandbox, PORTABLE)
        given = () if split.origin == MADE_UP else split.held_out[:_GIVEN_FEEDS]
        trials = [make_trial("one of your samples", sample.feed or {}, original, paddings) for sample in given]
        # The exported graph is the reference, since PyTorch's own kernels disagree on a query that sees no key.
        return trials + odd_mask_trials(source.inputs, lambda: bench.open(self._graph), paddings)

    def make(self, precision: Precision) -> Made:
        job = self._job
        settings, saved = self._settings(precision), job.saved_plans.get(precision.name)
        tuner = self._tuner(settings.target)
        if saved is not None:
            self._refuse_other_samples(saved, precision)
            proposals = iter([tuner.replay(settings, saved.recipe)])
        else:
            proposals = tuner.proposals(Goal(settings, job.budget(precision), job.request.max_size, job.search_seconds))
        # All that tuning learns from the judging samples is that a plan missed.
        for misses, tuned in enumerate(_or_untuned(proposals, tuner, settings)):
            made = self._write(tuner, tuned, precision, misses)
            if made.report.fidelity is None:  # it does not load, or it crashes
                return made
            if made.report.fidelity.met:
                break
        job.progress(f"Timing {precision.name}", None)
        run = open_model(job.stage.bundle / made.report.path, job.source.frontend.task.generates, Session)
        speeds = self.jury.speeds(run, original_runner(job.source, job.request.outputs, Session))
        return dataclasses.replace(made, report=dataclasses.replace(made.report, speeds=speeds))

    def _settings(self, precision: Precision) -> Settings:
        return dataclasses.replace(self._job.request.settings(precision), is_measured=self._job.split.origin != MADE_UP)

    def _new_tuner(self, target: Target) -> Tuner:
        job, task = self._job, self._job.source.frontend.task
        bench = Workbench(job.stage.scratch, self._sandbox, target, task.generates)
        context = rewriting_context(target, task, job.request.keep_padding, job.request.drop_padding)
        self.rewritten[target] = rewrite_checked(
            self._graph, context, fp32_checker(bench, self._graph_trials), job.progress
        )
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
        model, weights = finished(tuned.graph, self._settings(precision), tuned.plan, measure)
        weights = tuple(dataclasses.replace(weight, db=tuned.layer_db.get(weight.name)) for weight in weights)
        written = write_precision(job, precision, model, weights)
        job.progress(f"Checking {precision.name}", None)
        verdict = written.judged(self.jury, self._sandbox)
        made, notes = written.made(verdict, tuned.recipe, self._fingerprint), tuned.notes
        if earlier_misses:
            notes += (f"This is plan {earlier_misses + 1}: the judging samples failed each faster one.",)
        to_blame = () if isinstance(verdict, Check) or verdict.fidelity.met else tuned.ranking[:_BLAMED]
        return dataclasses.replace(made, report=dataclasses.replace(made.report, notes=notes, to_blame=to_blame))
