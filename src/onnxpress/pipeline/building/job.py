"""One build: what its stages are given, and what they hand to the stage that writes the bundle."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from onnxpress.bundle.report import MovedSample
from onnxpress.bundle.staging import Stage
from onnxpress.graph.opsets import with_opset
from onnxpress.pipeline.building.request import BuildRequest
from onnxpress.pipeline.building.saved_plans import SavedPlan
from onnxpress.pipeline.rewriting import REWRITING_OPSET, keep_outputs
from onnxpress.pipeline.sampling import Split
from onnxpress.precisions import Precision
from onnxpress.progress import Progress
from onnxpress.quantization.apply import needed_opset
from onnxpress.results import Check, FileReport, RewriteReport
from onnxpress.sources.export import Export
from onnxpress.sources.source import Source
from onnxpress.tasks.task import Answer


@dataclass(frozen=True)
class Job:
    request: BuildRequest
    source: Source
    is_tuned: bool  # the model fits in memory; else it is streamed
    split: Split
    truncated: int  # how many of the samples are too long for the model
    saved_plans: dict[str, SavedPlan]
    search_seconds: float
    stage: Stage
    progress: Progress

    def export(self) -> Export:
        """The source's graph with the outputs that were asked for, in an opset that holds every precision."""
        request = self.request
        self.progress("Exporting", None)
        export = self.source.export()
        graph = export.graph
        keep_outputs(graph, request.outputs)
        request.settings(request.precisions[0]).filter.refuse_idle_patterns(graph)
        needed = max(needed_opset(request.settings(precision)) for precision in request.precisions)
        return Export(with_opset(graph, request.opset or max(needed, REWRITING_OPSET), "Building"), export.assumptions)

    def budget(self, precision: Precision) -> float:
        saved = self.saved_plans.get(precision.name)
        if saved is not None and self.request.min_agreement is None:
            return saved.budget
        return self.request.budget(self.source.frontend.task, precision, len(self.split.held_out))


@dataclass(frozen=True)
class Made:
    """The model in one precision."""

    report: FileReport
    plan: SavedPlan
    files: tuple[Path, ...]
    moved: tuple[MovedSample, ...] = ()
    reference_db: float | None = None


@dataclass(frozen=True)
class Outcome:
    made: Sequence[Made]
    rewrites: tuple[RewriteReport, ...]
    checks: tuple[Check, ...]  # of the rewritten fp32 graph
    references: Sequence[Answer]
    tuned_on: int
    notes: Sequence[str]
