"""From a request and its loaded model to a job: refuse what cannot work, and settle the samples."""

from __future__ import annotations

from onnxpress.bundle.staging import Stage
from onnxpress.pipeline.building.candidates import with_candidates, with_saved_candidates
from onnxpress.pipeline.building.job import Job
from onnxpress.pipeline.building.request import BuildRequest
from onnxpress.pipeline.building.saved_plans import SavedPlan
from onnxpress.pipeline.building.streamed import refuse_what_needs_tuning
from onnxpress.pipeline.continuing import continued_split
from onnxpress.pipeline.sampling import choose_samples, split_samples
from onnxpress.progress import Progress
from onnxpress.samples.reading import Data
from onnxpress.sources.source import Source
from onnxpress.web.memory import refuse_too_large


def prepare_job(
    request: BuildRequest,
    source: Source,
    data: Data | None,
    plans: dict[str, SavedPlan],
    search_seconds: float,
    stage: Stage,
    progress: Progress,
) -> Job:
    if request.is_for_web:
        refuse_too_large(source.size, request.precisions, any_will_do=request.is_auto)
    request.refuse_dropping_the_answer(source.frontend.task)
    is_tuned = not source.streamed and source.size <= request.held_bytes
    if not is_tuned:
        refuse_what_needs_tuning(request, plans)

    chosen = choose_samples(source.frontend, source.inputs, data, request.column, request.samples)
    saved, source = source.frontend, with_candidates(source, request.labels, chosen)
    split = split_samples(source.frontend, source.inputs, chosen, {plan.samples for plan in plans.values()})
    split = with_saved_candidates(split, saved)
    if source.frontend.task.generates and not request.no_verify:
        progress("Letting the original write", None)
        split = continued_split(source, split, for_tuning=is_tuned)
    truncated = source.frontend.count_truncated(chosen.samples)
    return Job(request, source, is_tuned, split, truncated, plans, search_seconds, stage, progress)
