"""Make a bundle's ONNX files from a model that fits in memory, one precision at a time: tune, write, evaluate."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence

import onnx_ir as ir

from onnxpress.bundle.staging import Stage
from onnxpress.compression.finishing import finished
from onnxpress.compression.rewriting import fp32_checker, rewrite_checked
from onnxpress.compression.steps import proposals, reads_samples, replay
from onnxpress.compression.tuner import Candidate, Goal, PruningRows, SavedPlan, Tuner
from onnxpress.compression.workbench import Workbench
from onnxpress.errors import OnnxpressError
from onnxpress.evaluation.checks import Trial, make_trial
from onnxpress.evaluation.classes import refuse_rare_classes
from onnxpress.evaluation.dummy_inputs import DUMMY
from onnxpress.evaluation.evaluator import Evaluator
from onnxpress.evaluation.fidelity import Reference
from onnxpress.evaluation.odd_masks import odd_mask_trials
from onnxpress.evaluation.sampling import Split, fingerprint
from onnxpress.evaluation.threads import limited_threads
from onnxpress.evaluation.trials import Original, source_trials, untried_limits
from onnxpress.pipeline.building.artifacts import Artifact, Outcome, write_artifact
from onnxpress.pipeline.building.fused import unless_slower, with_fused
from onnxpress.progress import Progress
from onnxpress.results import Check
from onnxpress.runtime.opening import open_file
from onnxpress.runtime.sample import Kind
from onnxpress.runtime.sandbox import CrashError, Sandbox
from onnxpress.runtime.tensors import Runner
from onnxpress.runtime.verification import none_failed
from onnxpress.targets import PORTABLE, Target

_BLAMED, _GIVEN_FEEDS = 5, 4
_PACKING = "the pruned graph, packed in fp32"
_WHY_NOT = {True: "is slower", False: "misses the budget", None: "cannot be checked without --data"}


def build_in_memory(
    original: Original,
    split: Split,
    goals: Sequence[Goal],
    keep_fastest: bool,
    threads: int | None,
    stage: Stage,
    progress: Progress,
) -> Outcome:
    limits = untried_limits(original)
    with Sandbox(threads) as sandbox:
        builder, artifacts = _Builder(original, split, sandbox, stage, progress), list[Artifact]()
        for goal in goals:
            # After the first two, auto's candidates are smaller or closer, but faster only a token at a time.
            is_quantized = goal.settings.precision.scheme is not None
            may_be_faster = len(artifacts) < 2 or (original.source.processor.generates and is_quantized)
            if not keep_fastest or may_be_faster or not any(item.report.passed for item in artifacts):
                artifacts.append(builder.build(goal))
    notes = [builder.evaluator.scorer.note]
    if keep_fastest:
        chosen = _fastest(artifacts)
        for file in (file for item in artifacts if item is not chosen for file in (*item.files, *item.fused_files)):
            file.unlink()
        artifacts, notes = [chosen], [*notes, *_why_chosen(chosen, artifacts)]
    rewritten = [tuner.rewritten for tuner in builder.tuners.values()]
    checks = tuple(check for item in rewritten for check in item.checks)
    return Outcome(
        artifacts, rewritten[0].reports, checks, builder.evaluator.references.expected, split.tuned_on, notes, limits
    )


class _Builder:
    def __init__(self, original: Original, split: Split, sandbox: Sandbox, stage: Stage, progress: Progress) -> None:
        self._original, self._split, self._sandbox, self._stage, self._progress = (
            original,
            split,
            sandbox,
            stage,
            progress,
        )
        progress("Running the original", None)
        self._processor, run = original.source.processor, original.open(sandbox.open)
        trials = source_trials(original.source, original.export, run)
        self._graph_trials = trials + self._trials_without_a_task(run)
        self.evaluator = Evaluator(run, self._processor, split.test, split.references, trials, split.perturbed_test)
        self._validation = Reference.of(run, self._processor, split.validation)
        self._out_of_domain = Reference.of(run, self._processor, split.out_of_domain) if split.out_of_domain else None
        self._fingerprint = fingerprint(self._processor, [*split.calibration, *split.fitting])
        self._pruning = self._pruning_rows(run) if split.fitting else None
        self.tuners: dict[Target, Tuner] = {}  # a browser's two engines each get a graph of their own

    def build(self, goal: Goal) -> Artifact:
        tuner = self._tuner(goal)
        # All that tuning learns from the test samples is that a candidate missed.
        for misses, candidate in enumerate(self._candidates(tuner, goal)):
            retried = [f"This is plan {misses + 1}: the test samples failed each faster one."] * bool(misses)
            artifact = self._evaluate(tuner, goal, candidate.noting(*retried))
            if artifact.report.fidelity is None:  # it does not load, or it crashes
                return artifact
            # A check that a pruned model fails may well hold for a larger one.
            if artifact.report.fidelity.met and (none_failed(artifact.report.checks) or not artifact.report.is_pruned):
                break
        artifact = with_fused(artifact, candidate.model.graph, candidate.model.plan, self.evaluator, self._sandbox)
        self._progress(f"Timing {artifact.report.precision}", None)
        report = artifact.report
        engines = [functools.partial(open_file, threads=1, is_fused=own is not report) for own in report.in_each_engine]
        with limited_threads(1):
            runs = [self._processor.open(artifact.files[0], engine) for engine in engines]
            speeds = self.evaluator.speeds(runs, self._original.open(engines[0]))
        fused = report.fused and dataclasses.replace(report.fused, speeds=speeds[1])
        return unless_slower(artifact.reporting(speeds=speeds[0], fused=fused))

    def _pruning_rows(self, run: Runner) -> PruningRows:
        split, processor = self._split, self._processor
        selection = Reference.of(run, processor, split.selection)
        refuse_rare_classes(processor, [*selection.expected, *self.evaluator.test.expected])
        harder = [Reference.of(run, processor, split.perturbed_selection)] if split.perturbed_selection else []
        return PruningRows(split.fitting, (selection, *harder))

    def _trials_without_a_task(self, run: Runner) -> list[Trial]:
        """No tokenizer vouches for the masks, so the rewrites are also checked on the user's own and on odd ones."""
        source, split = self._original.source, self._split
        if source.processor.task.kind is not Kind.FEED:
            return []
        bench = Workbench(self._stage.scratch, self._sandbox, PORTABLE)
        given = () if split.origin == DUMMY else split.test[:_GIVEN_FEEDS]
        trials = [make_trial("one of your samples", sample.feed or {}, run, source.paddings) for sample in given]
        # The exported graph is the reference, since PyTorch's own kernels disagree on a query that sees no key.
        return trials + odd_mask_trials(source.inputs, lambda: bench.open(self._original.export.graph), source.paddings)

    def _tuner(self, goal: Goal) -> Tuner:
        if (target := goal.settings.target) not in self.tuners:
            bench = Workbench(self._stage.scratch, self._sandbox, target, self._processor.generates)
            check = fp32_checker(bench, self._graph_trials)
            rewritten = rewrite_checked(self._original.export.graph, goal.rewriting, check, self._progress)
            calibration = self._split.calibration if goal.calibrates else ()
            self.tuners[target] = Tuner(
                rewritten, bench, calibration, self._validation, self._out_of_domain, self._progress, self._pruning
            )
        return self.tuners[target]

    def _candidates(self, tuner: Tuner, goal: Goal) -> Iterator[Candidate]:
        if (saved := goal.replayed) is None:
            try:
                yield from proposals(tuner, goal)
            except CrashError as error:
                yield replay(tuner, goal, {}).noting(f"Tuning was given up: {error}")
            return
        if saved.samples not in ("", self._fingerprint) and (
            reads_samples(saved.recipe) or goal.settings.precision.half
        ):
            way_out = "Leave out --data" if saved.origin == "built-in" else "Give the same --data"
            raise OnnxpressError(
                f"The plan was calibrated on other samples ({saved.origin}). {way_out}, or build without --plan."
            )
        yield replay(tuner, goal, saved.recipe)

    def _evaluate(self, tuner: Tuner, goal: Goal, candidate: Candidate) -> Artifact:
        def find_overflows(lowered: ir.Model) -> set[str]:
            return tuner.bench.overflows(lowered, tuner.feeds("Measuring ranges for fp16"))

        tuned, was_streamed = candidate.model, goal.replayed is not None and not goal.replayed.samples
        model, weights = finished(tuned.graph, goal.settings, tuned.plan, None if was_streamed else find_overflows)
        weights = tuple(dataclasses.replace(weight, db=tuned.layer_db.get(weight.name)) for weight in weights)
        plan = SavedPlan(candidate.recipe, goal.budget, self._fingerprint, self._split.origin, "")
        artifact = write_artifact(self._stage.bundle, goal, model, weights, plan, self._progress)
        self._progress(f"Checking {artifact.report.precision}", None)
        if candidate.pruning and candidate.pruning.blocks:
            artifact = artifact.reporting(checks=(*artifact.report.checks, self._packing_check(tuner, candidate)))
        artifact = artifact.reporting(pruning=candidate.pruning).evaluated(self.evaluator, self._sandbox)
        missed = artifact.report.fidelity is not None and not artifact.report.fidelity.met
        return artifact.reporting(notes=candidate.notes, to_blame=candidate.ranking[:_BLAMED] if missed else ())

    def _packing_check(self, tuner: Tuner, candidate: Candidate) -> Check:
        """The packing rewrites run again on a pruned graph, so they are held to that graph as it was before them."""
        assert candidate.unpacked is not None
        unpacked = tuner.bench.open(candidate.unpacked)
        trials = [
            dataclasses.replace(trial, expected=unpacked(trial.feed)) for trial in self._graph_trials if trial.expected
        ]
        checks = fp32_checker(tuner.bench, trials)(candidate.uncalibrated)
        if failed := next((check for check in checks if check.passed is False), None):
            return Check(_PACKING, False, failed.db, f"at {failed.name}, {failed.note}")
        return Check(_PACKING, True if checks else None, min((c.db for c in checks if c.db is not None), default=None))


def _fastest(tried: Sequence[Artifact]) -> Artifact:
    """The fastest that passed, or else the nearest miss."""
    if passing := [item for item in tried if item.report.passed]:
        return min(passing, key=_time)
    if sound := [item for item in tried if none_failed(item.report.checks)]:
        return max(sound, key=lambda item: item.report.fidelity.db if item.report.fidelity else 0)
    return min(tried, key=lambda item: item.report.size)


def _why_chosen(chosen: Artifact, tried: Sequence[Artifact]) -> Iterator[str]:
    others = "; ".join(f"{item.report.precision} {_why_not(item)}" for item in tried if item is not chosen)
    yield f"auto chose {chosen.report.precision}{'' if chosen.report.passed else ' as the nearest miss'}: {others}."
    if chosen.report.speeds and (first := tried[0]).report.speeds and (ratio := _time(chosen) / _time(first)) > 1:
        yield f"That is {ratio:.1f} times as slow as {first.report.precision}, which {_why_not(first)}."


def _time(artifact: Artifact) -> float:
    speeds, fidelity = artifact.report.in_each_engine[-1].speeds, artifact.report.fidelity
    generates = fidelity is not None and fidelity.divergence is not None  # then it is the later tokens that count
    return speeds[-1].milliseconds if generates else sum(speed.milliseconds for speed in speeds)


def _why_not(artifact: Artifact) -> str:
    failed = next((f"fails '{check.name}'" for check in artifact.report.checks if check.passed is False), None)
    return failed or _WHY_NOT[artifact.report.passed]
