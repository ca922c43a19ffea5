"""Make a bundle's ONNX files without ever holding the weights, or writing them in fp32 on the way.

So nothing is calibrated or searched for. The written files are checked afterwards, one model at a time.
"""

from __future__ import annotations

import contextlib
from collections.abc import Mapping
from pathlib import Path

from onnxpress.errors import OnnxpressError
from onnxpress.figures import size
from onnxpress.measure.isolation import Sandbox
from onnxpress.measure.memory import spare_memory
from onnxpress.pipeline.building.job import Job, Outcome
from onnxpress.pipeline.building.judging import Jury, Verdict
from onnxpress.pipeline.building.request import BuildRequest
from onnxpress.pipeline.building.saved_plans import SavedPlan
from onnxpress.pipeline.building.written import Written, write_precision
from onnxpress.pipeline.rewriting import rewrite_unchecked, rewriting_context
from onnxpress.pipeline.trials import original_runner, source_trials
from onnxpress.results import Check
from onnxpress.sources.export import Export
from onnxpress.tuning.finishing import finished
from onnxpress.tuning.tuner import Recipe

_CHECK = "against the original"
_UNMEASURED_HALF = (
    "No activation was measured against fp16's range, and a CPU does not show an overflow. Run `onnxpress verify` "
    "with the --provider that will serve the file."
)
_LONGEST_TRIAL = 256  # tokens; a model this large takes minutes for each thousand
# ONNX Runtime repacks weights as it loads them, and on a CPU it widens fp16.
_LOADED_SHARE, _LOADED_HALF_SHARE, _PROCESS_BYTES = 2, 3, 200_000_000


def refuse_what_needs_tuning(request: BuildRequest, plans: Mapping[str, SavedPlan]) -> None:
    if request.is_auto or any(saved.recipe != Recipe() for saved in plans.values()):
        asked = "--precision auto" if request.is_auto else "This --plan"
        raise OnnxpressError(
            f"{asked} has to run the model in fp32, but {_why_streamed(request)}. Name a --precision instead."
        )


def _why_streamed(request: BuildRequest) -> str:
    return "--no-verify was given" if request.no_verify else "the model is too large to hold in fp32; see --max-memory"


def make_streamed(job: Job) -> Outcome:
    request, task, why = job.request, job.source.frontend.task, _why_streamed(job.request)
    export = job.export()
    settings = [request.settings(precision) for precision in request.precisions]
    rewritten = {
        target: rewrite_unchecked(
            export.graph, rewriting_context(target, task, request.keep_padding, request.drop_padding), job.progress
        )
        for target in dict.fromkeys(item.target for item in settings)
    }
    files = [write_precision(job, item.precision, *finished(rewritten[item.target].model, item)) for item in settings]

    reasons = [why if request.no_verify else _too_large(job, file.size, file.precision.half) for file in files]
    jury, reason = _ask_original(job, export) if None in reasons else (None, "")
    verdicts = [
        _verdict(job, jury, file) if jury and not own else Check(_CHECK, None, note=own or reason)
        for file, own in zip(files, reasons, strict=True)
    ]
    return Outcome(
        [file.made(verdict, Recipe(), samples="") for file, verdict in zip(files, verdicts, strict=True)],
        rewritten[settings[0].target].reports,
        (Check("at unseen shapes", None, note=why),),
        jury.references.expected if jury else (),
        0,
        [
            f"Nothing was calibrated, searched for or timed, because {why}.",
            _UNMEASURED_HALF if any(file.precision.half for file in files) else "",
            jury.examiner.note if jury else "",
        ],
    )


def _too_large(job: Job, file_size: int, half: bool) -> str | None:
    needed = file_size * (_LOADED_HALF_SHARE if half else _LOADED_SHARE) + _PROCESS_BYTES
    spare = spare_memory(job.request.memory)
    return f"running it takes about {size(needed)} of memory, and {size(spare)} is free" if needed > spare else None


def _ask_original(job: Job, export: Export) -> tuple[Jury | None, str]:
    """A jury that has the original's answers, or why there is none. The original is closed again."""
    source, split = job.source, job.split
    if isinstance(source.run, Path) and (reason := _too_large(job, source.size, half=False)):
        return None, reason.replace("running it", "running the original")
    job.progress("Running the original", None)
    with contextlib.suppress(MemoryError), Sandbox() as sandbox:
        original = original_runner(source, job.request.outputs, sandbox.open)
        trials = source_trials(source, export, original, _LONGEST_TRIAL)
        return Jury(original, source.frontend, split.held_out, split.references, trials), ""
    return None, "the original's process died, probably for want of memory"


def _verdict(job: Job, jury: Jury, file: Written) -> Verdict | Check:
    job.progress(f"Checking {file.precision.name}", None)
    with contextlib.suppress(MemoryError), Sandbox() as sandbox:
        return file.judged(jury, sandbox, graph_checked=False)
    return Check(_CHECK, None, note="its process died, probably for want of memory")
