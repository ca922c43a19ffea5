"""Make a bundle's ONNX files from a model that fits in memory, one precision at a time: tune, write, evaluate."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator
from typing import TYPE_CHECKING

import onnx_ir as ir

from onnxpress.bundle.staging import Stage
from onnxpress.compression.candidates import Proposal, candidates, reads_samples, replay
from onnxpress.compression.finishing import finished
from onnxpress.compression.rewriting import Rewritten, fp32_checker, rewrite_checked
from onnxpress.compression.tuner import Goal, SavedPlan, Tuner
from onnxpress.compression.workbench import Workbench
from onnxpress.evaluation.checks import Trial, make_trial
from onnxpress.evaluation.classes import refuse_rare_classes
from onnxpress.evaluation.dummy_inputs import DUMMY
from onnxpress.evaluation.fidelity import Reference
from onnxpress.evaluation.odd_masks import odd_mask_trials
from onnxpress.evaluation.sampling import PruningSplit, fingerprint
from onnxpress.evaluation.threads import limited_threads
from onnxpress.evaluation.trials import Original, source_trials, untried_limits
from onnxpress.pipeline.building.artifacts import Artifact, Outcome, write_artifact
from onnxpress.pipeline.building.auto import is_worth_building, keep_fastest
from onnxpress.pipeline.building.fused import unless_slower, with_fused
from onnxpress.pipeline.building.job import Job
from onnxpress.pipeline.building.saved_plans import refuse_other_samples
from onnxpress.progress import Progress, Steps
from onnxpress.runtime.opening import open_file
from onnxpress.runtime.sample import Kind
from onnxpress.runtime.sandbox import CrashError, Sandbox
from onnxpress.runtime.tensors import Runner
from onnxpress.runtime.verification import none_failed
from onnxpress.targets import PORTABLE, Target

if TYPE_CHECKING:
    from onnxpress.compression.pruning.proposals import PruningLoop

_BLAMED, _GIVEN_FEEDS = 5, 4


def build_in_memory(job: Job, original: Original, stage: Stage, progress: Steps) -> Outcome:
    limits, is_auto = untried_limits(original), job.options.is_auto
    with Sandbox(job.options.threads) as sandbox:
        builder, artifacts = _Builder(job, original, sandbox, stage, progress), list[Artifact]()
        builder.prepare(job.goals[0])
        for goal in job.goals:
            progress.advance()
            if not is_auto or is_worth_building(goal, artifacts, job.source.processor.generates):
                artifacts.append(builder.build(goal))
    notes = [builder.evaluator.scorer.note]
    if is_auto:
        chosen, reasons = keep_fastest(artifacts)
        artifacts, notes = [chosen], [*notes, *reasons]
    rewritten = [item.rewritten for item in builder.prepared.values()]
    checks = tuple(check for item in rewritten for check in item.checks)
    references = builder.evaluator.references.expected
    return Outcome(artifacts, rewritten[0].reports, checks, references, job.split.tuned_on, notes, limits)


@dataclasses.dataclass(frozen=True)
class _Prepared:
    """The work that all the precisions for one target share."""

    rewritten: Rewritten
    tuner: Tuner
    pruning: PruningLoop | None


class _Builder:
    def __init__(self, job: Job, original: Original, sandbox: Sandbox, stage: Stage, progress: Progress) -> None:
        self._options, self._split, self._original = job.options, job.split, original
        self._sandbox, self._stage, self._progress = sandbox, stage, progress
        progress("Running the original", None)
        open_once = functools.cache(sandbox.open)
        split, self._processor, run = job.split, job.source.processor, original.open(open_once)
        pruning = split.pruning or PruningSplit((), (), ())
        answered = functools.partial(Reference.of, run, self._processor)
        trials = source_trials(original.source, original.export, run)
        self._graph_trials = trials + self._trials_without_a_task(run)
        self.evaluator = job.evaluator(original, open_once, trials)
        self._validation = answered(split.validation)
        self._out_of_domain = answered(split.out_of_domain) if split.out_of_domain else None
        self._fingerprint = fingerprint(self._processor, [*split.calibration, *pruning.fitting])
        self._selections = list(map(answered, pruning.selections))
        if self._selections:
            refuse_rare_classes(self._processor, [*self._selections[0].expected, *self.evaluator.test.expected])
        self.prepared: dict[Target, _Prepared] = {}  # the web target's Wasm and WebGPU each get their own graph

    def build(self, goal: Goal) -> Artifact:
        prepared = self.prepare(goal)
        tuner = dataclasses.replace(prepared.tuner, goal=goal)
        # All that tuning learns from the test samples is that a candidate missed.
        for number, proposal in enumerate(self._proposals(tuner, prepared.pruning), 1):
            artifact = self._evaluate(tuner, proposal, number)
            if artifact.report.fidelity is None:  # it does not load, or it crashes
                return artifact
            fidelity, report = artifact.report.fidelity, artifact.report
            is_close = fidelity.met and (fidelity.retrieval is None or fidelity.retrieval.met)
            tuned = proposal.candidate.model
            artifact = with_fused(artifact, tuned.graph, tuned.plan, self.evaluator, self._sandbox)
            # What a pruned model fails may well hold for a larger one, which the fused engine still runs faster.
            wants_larger = report.is_pruned and (artifact.fused_missed_budget or not none_failed(report.checks))
            if is_close and not wants_larger:
                break
        return unless_slower(self._timed(artifact))

    def _timed(self, artifact: Artifact) -> Artifact:
        report = artifact.report
        self._progress(f"Timing {report.precision}", None)
        engines = [functools.partial(open_file, threads=1, is_fused=own is not report) for own in report.in_each_engine]
        with limited_threads(1):
            runs = [self._processor.open(artifact.files[0], engine) for engine in engines]
            speeds = self.evaluator.speeds(runs, self._original.open(engines[0]))
        fused = report.fused and dataclasses.replace(report.fused, speeds=speeds[1])
        return artifact.reporting(speeds=speeds[0], fused=fused)

    def _trials_without_a_task(self, run: Runner) -> list[Trial]:
        """Return trials on the user's feeds and on unusual masks, for a model with no tokenizer to make its masks."""
        source, split = self._original.source, self._split
        if source.processor.task.kind is not Kind.FEED:
            return []
        bench = Workbench(self._stage.scratch, self._sandbox, PORTABLE)
        given = () if split.origin == DUMMY else split.test[:_GIVEN_FEEDS]
        trials = [make_trial("one of your samples", sample.feed or {}, run, source.paddings) for sample in given]
        # The exported graph is the reference, since PyTorch's own kernels disagree on a query that sees no key.
        return trials + odd_mask_trials(source.inputs, lambda: bench.open(self._original.export.graph), source.paddings)

    def prepare(self, goal: Goal) -> _Prepared:
        if (target := goal.settings.target) in self.prepared:
            return self.prepared[target]
        bench = Workbench(self._stage.scratch, self._sandbox, target, self._processor.generates)
        check = fp32_checker(bench, self._graph_trials)
        rewritten = rewrite_checked(self._original.export.graph, goal.rewriting, check, self._progress)
        calibration = () if self._options.no_calibration else self._split.calibration
        tuner = Tuner(rewritten.model, goal, bench, calibration, self._validation, self._out_of_domain, self._progress)
        pruning = None
        if rows := self._split.pruning:
            from onnxpress.compression.pruning.proposals import PruningLoop  # torch takes seconds to import

            seconds = self._options.prune_seconds
            pruning = PruningLoop(rewritten, rows.fitting, self._selections, self._graph_trials, seconds)
        return self.prepared.setdefault(target, _Prepared(rewritten, tuner, pruning))

    def _proposals(self, tuner: Tuner, pruning: PruningLoop | None) -> Iterator[Proposal]:
        if saved := tuner.goal.replayed:
            if reads_samples(saved.recipe) or tuner.goal.settings.precision.half:
                refuse_other_samples(saved, self._split.origin, self._fingerprint)
            yield pruning.replayed(tuner, saved.recipe) if pruning else Proposal(replay(tuner, saved.recipe))
            return
        try:
            yield from pruning.proposals(tuner) if pruning else map(Proposal, candidates(tuner))
        except CrashError as error:
            yield Proposal(replay(tuner, {}).noting(f"Tuning was given up: {error}"))

    def _evaluate(self, tuner: Tuner, proposal: Proposal, number: int) -> Artifact:
        def find_overflows(lowered: ir.Model) -> set[str]:
            return tuner.bench.overflows(lowered, tuner.feeds("Measuring ranges for fp16"))

        goal, candidate = tuner.goal, proposal.candidate
        if number > 1:
            candidate = candidate.noting(f"This is plan {number}: the test samples failed each faster one.")
        tuned, was_streamed = candidate.model, goal.replayed is not None and not goal.replayed.samples
        model, weights = finished(tuned.graph, goal.settings, tuned.plan, None if was_streamed else find_overflows)
        weights = tuple(dataclasses.replace(weight, db=tuned.layer_db.get(weight.name)) for weight in weights)
        plan = SavedPlan(candidate.recipe, goal.budget, self._fingerprint, self._split.origin, "")
        artifact = write_artifact(self._stage.bundle, goal, model, weights, plan, self._progress)
        self._progress(f"Checking {artifact.report.precision}", None)
        artifact = artifact.reporting(pruning=proposal.pruning, checks=(*artifact.report.checks, *proposal.checks))
        artifact = artifact.evaluated(self.evaluator, self._sandbox)
        missed = artifact.report.fidelity is not None and not artifact.report.fidelity.met
        return artifact.reporting(notes=candidate.notes, to_blame=candidate.ranking[:_BLAMED] if missed else ())
