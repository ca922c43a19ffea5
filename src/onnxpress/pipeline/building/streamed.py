"""Make a bundle's ONNX files by streaming the weights, without holding them in memory or writing an fp32 copy.

Calibration and precision fallback are skipped. The written files are checked afterwards, one model at a time.
"""

from __future__ import annotations

import contextlib
import functools
from pathlib import Path

import onnx_ir as ir

from onnxpress.bundle.staging import Stage
from onnxpress.compression.finishing import finished
from onnxpress.compression.rewriting import rewrite_unchecked
from onnxpress.compression.tuner import SavedPlan
from onnxpress.evaluation.evaluator import Evaluator
from onnxpress.evaluation.memory import why_not_runnable
from onnxpress.evaluation.trials import LONGEST_STREAMED, Original, source_trials, untried_limits
from onnxpress.pipeline.building.artifacts import Artifact, Outcome, write_artifact
from onnxpress.pipeline.building.fused import with_fused
from onnxpress.pipeline.building.job import Job
from onnxpress.progress import Progress, Steps
from onnxpress.results import Check
from onnxpress.runtime.sandbox import CrashError, Sandbox

_CHECK = "against the original"
_UNMEASURED_HALF = (
    "No activation was measured against fp16's range, and a CPU does not show an overflow. Run `onnxpress verify` "
    "with the --provider that will serve the file."
)
_HALF_RANGE = Check("within fp16's range", None, note="a CPU computes in fp32, and so hides an overflow")


def build_streamed(job: Job, original: Original, stage: Stage, progress: Steps) -> Outcome:
    split, goals, why, threads, bundle = job.split, job.goals, job.why_streamed, job.options.threads, stage.bundle
    memory = None if job.options.no_verify else job.options.memory  # bytes that the checks may use
    contexts = {goal.settings.target: goal.rewriting for goal in goals}
    rewritten = {target: rewrite_unchecked(original.export.graph, item, progress) for target, item in contexts.items()}
    artifacts, reasons = list[Artifact](), list[str | None]()
    for goal in goals:
        progress.advance()
        model, weights = finished(rewritten[goal.settings.target].model, goal.settings)
        artifacts.append(
            write_artifact(bundle, goal, model, weights, SavedPlan({}, goal.budget, "", split.origin, ""), progress)
        )
        half = goal.settings.precision.half
        reasons.append(why if memory is None else why_not_runnable(artifacts[-1].report.size, half, memory))
    evaluator, reason = _ask_original(job, original, memory, progress) if memory and None in reasons else (None, "")
    return Outcome(
        [
            _evaluated(item, rewritten[item.goal.settings.target].model, evaluator, threads, progress)
            if evaluator and not own
            else item.not_evaluated(Check(_CHECK, None, note=own or reason))
            for item, own in zip(artifacts, reasons, strict=True)
        ],
        rewritten[goals[0].settings.target].reports,
        (Check("at unseen shapes", None, note=why),),
        evaluator.references.expected if evaluator else (),
        0,
        [
            f"Nothing was calibrated, searched for or timed, because {why}.",
            _UNMEASURED_HALF if any(goal.settings.precision.half for goal in goals) else "",
            evaluator.scorer.note if evaluator else "",
        ],
        untried_limits(original, LONGEST_STREAMED) if evaluator else (),
    )


def _ask_original(job: Job, original: Original, memory: int, progress: Progress) -> tuple[Evaluator | None, str]:
    """Run the original and close it again. Return an evaluator with its answers, or None and the reason."""
    source, threads = job.source, job.options.threads
    if isinstance(source.run, Path) and (reason := why_not_runnable(source.size, False, memory)):
        return None, reason.replace("running it", "running the original")
    progress("Running the original", None)
    try:
        with Sandbox(threads) as sandbox:
            run = original.open(open_once := functools.cache(sandbox.open))
            trials = source_trials(source, original.export, run, LONGEST_STREAMED)
            return job.evaluator(original, open_once, trials), ""
    except MemoryError:
        return None, "the original's process died, probably for want of memory"
    except CrashError as error:  # the files are written by now, and may have taken hours
        return None, str(error).rstrip(".")


def _evaluated(
    artifact: Artifact, graph: ir.Model, evaluator: Evaluator, threads: int | None, progress: Progress
) -> Artifact:
    progress(f"Checking {artifact.report.precision}", None)
    with contextlib.suppress(MemoryError), Sandbox(threads) as sandbox:
        artifact = artifact.evaluated(evaluator, sandbox, graph_checked=False)
        sandbox.close()  # the file is closed before the engine's copy of its weights is made
        artifact = with_fused(artifact, graph, None, evaluator, sandbox)
        may_overflow = artifact.goal.settings.precision.half and artifact.report.passed
        return artifact.not_evaluated(_HALF_RANGE) if may_overflow else artifact
    return artifact.not_evaluated(Check(_CHECK, None, note="its process died, probably for want of memory"))
