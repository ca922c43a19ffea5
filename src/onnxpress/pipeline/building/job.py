"""Resolve a build's options against the loaded model, once, into the job that the later stages carry out."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from onnxpress.compression.rewriting import rewriting_context
from onnxpress.compression.tuner import Goal
from onnxpress.data.reading import Data
from onnxpress.errors import OnnxpressError
from onnxpress.evaluation.checks import Trial
from onnxpress.evaluation.dummy_inputs import DUMMY
from onnxpress.evaluation.evaluator import Evaluator
from onnxpress.evaluation.memory import why_not_runnable
from onnxpress.evaluation.retrieval import Searcher
from onnxpress.evaluation.sampling import Split
from onnxpress.evaluation.trials import Original
from onnxpress.export.source import Source
from onnxpress.pipeline.building.options import BuildOptions
from onnxpress.pipeline.building.samples import prepare_samples
from onnxpress.pipeline.building.saved_plans import SavedPlans
from onnxpress.precisions import SAFE_UNCHECKED, Precision
from onnxpress.progress import Progress
from onnxpress.runtime.processors.processor import Task
from onnxpress.runtime.sample import Kind
from onnxpress.runtime.tensors import OpenFile
from onnxpress.web.memory import refuse_too_large


@dataclass(frozen=True)
class Job:
    options: BuildOptions
    source: Source
    split: Split
    goals: tuple[Goal, ...]  # one for each precision
    why_streamed: str  # empty if the model is held in memory and tuned

    def evaluator(self, original: Original, open_file: OpenFile, trials: Sequence[Trial]) -> Evaluator:
        """The original answers and searches with its whole vocabulary, so that the figures show what trimming costs."""
        split, whole, least = self.split, self.source.untrimmed or self.source, self.options.min_overlap
        run_whole = dataclasses.replace(original, source=whole).open(open_file)
        searcher = None
        if split.corpus is not None:
            searcher = Searcher(split.corpus, whole.processor, run_whole, least, departs=bool(whole.departures))
        return Evaluator(
            original.open(open_file),
            self.source.processor,
            split.test,
            split.references,
            trials,
            split.pruning.perturbed_test if split.pruning else (),
            searcher,
            None if whole is self.source else functools.partial(whole.processor.answers, run_whole),
        )


def resolve(options: BuildOptions, plans: SavedPlans, source: Source, data: Data | None, progress: Progress) -> Job:
    why_streamed = ""
    if source.streamed or source.size > options.held_bytes:
        too_large = "the model is too large to hold in fp32; see --max-memory"
        why_streamed = "--no-verify was given" if options.no_verify else too_large
    precisions = _unchecked_default(options, source) if why_streamed else options.precisions
    _refuse_the_impossible(options, plans, source, precisions, why_streamed)
    source, split = prepare_samples(options, source, data, not why_streamed, progress)
    processor, goals = source.processor, []
    for precision in precisions:
        saved, settings = plans.get(precision.name), options.settings(precision)
        given = saved.budget if saved and options.min_agreement is None else options.min_agreement
        settings = dataclasses.replace(
            settings,
            is_measured=not why_streamed and split.origin != DUMMY,
            independent_rows=processor.task.kind is not Kind.FEED and not processor.generates,
        )
        rewriting = rewriting_context(
            settings.target, processor.task, options.keep_padding, options.drop_padding, processor.why_keep_padding
        )
        budget = processor.metric.budget(len(split.test), 1 if options.is_auto else precision.leeway, given)
        goals.append(Goal(settings, rewriting, budget, options.max_size, options.search_seconds, saved))
    return Job(options, source, split, tuple(goals), why_streamed)


def _unchecked_default(options: BuildOptions, source: Source) -> list[Precision]:
    """Choose a streamed build's precisions. A file that will not be run defaults to one that is safe unchecked."""
    usual = options.precisions[0]
    largest = source.size if isinstance(source.run, Path) else source.size * usual.share
    if options.precision is None and (options.no_verify or why_not_runnable(largest, usual.half, options.memory)):
        return [SAFE_UNCHECKED]
    return options.precisions


def _refuse_the_impossible(
    options: BuildOptions, plans: SavedPlans, source: Source, precisions: Sequence[Precision], why_streamed: str
) -> None:
    task = source.processor.task
    if options.is_for_web:
        refuse_too_large(source.size, precisions, any_will_do=options.is_auto)
    _refuse_dropping_the_answer(options.outputs, task)
    if options.prune and task.processor.generates:
        raise OnnxpressError(f"--prune is not for models that generate, as {task.name} does. Leave it out.")
    if options.prune and why_streamed:
        raise OnnxpressError(f"--prune has to run the model in fp32, but {why_streamed}. Leave it out.")
    if why_streamed and (options.is_auto or any(any(plan.recipe.values()) for plan in plans.values())):
        asked = "--precision auto" if options.is_auto else "This --plan"
        raise OnnxpressError(f"{asked} has to run the model in fp32, but {why_streamed}. Name a --precision instead.")


def _refuse_dropping_the_answer(outputs: Sequence[str] | None, task: Task) -> None:
    if outputs is not None and task.processor.generates:
        raise OnnxpressError(f"{task.name} needs all its outputs. Leave out --outputs.")
    if outputs is None or set(task.outputs) <= set(outputs):
        return
    # An embedder needs only its pooled output. Every other task needs all of its outputs.
    if "sentence_embedding" not in task.outputs or "sentence_embedding" not in outputs:
        raise OnnxpressError(f"The checks of {task.name} read {task.outputs[-1]}. Add it to --outputs.")
