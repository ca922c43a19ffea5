"""Resolve a build's options, once, against the loaded model: what to make of each precision."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

from onnxpress.compression.rewriting import REWRITING_OPSET, keep_outputs, rewriting_context
from onnxpress.compression.tuner import Goal
from onnxpress.errors import OnnxpressError
from onnxpress.evaluation.dummy_inputs import DUMMY
from onnxpress.evaluation.sampling import Split
from onnxpress.evaluation.trials import Original
from onnxpress.export.source import Export, Source
from onnxpress.figures import size
from onnxpress.graph.opsets import with_opset
from onnxpress.graph.ports import LONGEST_KEY
from onnxpress.pipeline.building.options import BuildOptions
from onnxpress.pipeline.building.saved_plans import SavedPlans
from onnxpress.pipeline.building.streamed import why_not_runnable, why_streamed
from onnxpress.precisions import Precision, find_precision
from onnxpress.quantization.apply import needed_opset
from onnxpress.quantization.plan import plain_plan
from onnxpress.quantization.sites import Role, find_weights
from onnxpress.runtime.processors.processor import Task
from onnxpress.runtime.sample import Kind
from onnxpress.web.memory import refuse_too_large

_BITS = {"int8": 8, "int8-weights": 8, "int4": 4}  # for each weight, by scheme


def choose_precisions(options: BuildOptions, source: Source) -> list[Precision]:
    """Unless the user names one, a file that will never be run gets the precision that is safe without a check."""
    if options.precision is None and not options.holds(source):
        usual = options.precisions[0]
        largest = source.size if isinstance(source.run, Path) else source.size * usual.share
        if options.no_verify or why_not_runnable(largest, usual.half, options.memory):
            return [find_precision(options.for_target.unchecked_precision)]
    return options.precisions


def refuse_the_impossible(
    options: BuildOptions, source: Source, precisions: Sequence[Precision], plans: SavedPlans
) -> None:
    if options.is_for_web:
        refuse_too_large(source.size, precisions, any_will_do=options.is_auto)
    _refuse_dropping_the_answer(options.outputs, source.processor.task)
    if options.prune and source.processor.generates:
        raise OnnxpressError(
            f"--prune is not for models that generate, as {source.processor.task.name} does. Leave it out."
        )
    if options.prune and not options.holds(source):
        raise OnnxpressError(f"--prune has to run the model in fp32, but {why_streamed(True)}. Leave it out.")
    needs_tuning = options.is_auto or any(any(plan.recipe.values()) for plan in plans.by_precision.values())
    if needs_tuning and not options.holds(source):
        raise OnnxpressError(
            f"{'--precision auto' if options.is_auto else 'This --plan'} has to run the model in fp32, but "
            f"{why_streamed(not options.no_verify)}. Name a --precision instead."
        )


def refuse_impossible_size(options: BuildOptions, original: Original, goals: Sequence[Goal]) -> None:
    """Tuning only moves layers to a higher precision, so no file is smaller than its plainly quantized weights."""
    if options.max_size is None:
        return
    weights = find_weights(original.export.graph)
    # Pruning may remove any linear layer. It leaves the tables and the convolutions.
    kept = [weight for weight in weights if not (options.prune and weight.has(Role.MATMUL))]

    def least_size(goal: Goal) -> int:
        plan = plain_plan(kept, goal.settings)
        unquantized = 16 if goal.settings.precision.half else 32
        bits = {weight: _BITS.get(plan[weight.name].scheme or "", unquantized) for weight in kept}
        return sum(min(weight.tensor.nbytes, weight.tensor.size * count // 8) for weight, count in bits.items())

    sizes = {goal.settings.precision.name: least_size(goal) for goal in goals}
    name = (min if options.is_auto else max)(sizes, key=sizes.__getitem__)
    if sizes[name] > options.max_size:
        way_out = (
            "Raise it" if options.is_auto or name.startswith("int4") else "Raise it, or choose a smaller --precision"
        )
        raise OnnxpressError(
            f"--max-size is {size(options.max_size)}, but this model's weights alone take {size(sizes[name])} in "
            f"{name}. {way_out}."
        )


def resolve_goal(
    options: BuildOptions,
    precision: Precision,
    source: Source,
    split: Split,
    plans: SavedPlans,
    search_seconds: float,
    prune_seconds: float,
) -> Goal:
    task, saved, settings = source.processor.task, plans.by_precision.get(precision.name), options.settings(precision)
    given = saved.budget if saved and options.min_agreement is None else options.min_agreement
    return Goal(
        dataclasses.replace(
            settings,
            is_measured=options.holds(source) and split.origin != DUMMY,
            independent_rows=task.kind is not Kind.FEED and not source.processor.generates,
        ),
        rewriting_context(
            settings.target, task, options.keep_padding, options.drop_padding, source.processor.why_keep_padding
        ),
        source.processor.metric.budget(len(split.test), 1 if options.is_auto else precision.leeway, given),
        options.max_size,
        search_seconds,
        not options.no_calibration,
        saved,
        plans.is_this_version,
        prune_seconds,
    )


def export_original(options: BuildOptions, source: Source, goals: Sequence[Goal]) -> Original:
    """The source's graph with the outputs that were asked for, in an opset that holds every precision."""
    export = source.export()
    keep_outputs(export.graph, options.outputs)
    if (text := source.processor.text_settings) and text.model_max_length:
        export.graph.metadata_props[LONGEST_KEY] = str(text.model_max_length)
    goals[0].settings.filter.refuse_idle_patterns(export.graph)
    opset = options.opset or max(REWRITING_OPSET, *(needed_opset(goal.settings) for goal in goals))
    return Original(
        source,
        Export(with_opset(export.graph, opset, "Building"), functools.cache(export.assumptions)),
        options.outputs,
    )


def _refuse_dropping_the_answer(outputs: Sequence[str] | None, task: Task) -> None:
    if outputs is not None and task.processor.generates:
        raise OnnxpressError(f"{task.name} needs all its outputs. Leave out --outputs.")
    if outputs is None or set(task.outputs) <= set(outputs):
        return
    # An embedder's answer can be read from its pooled output alone. No other task's can do without any.
    if "sentence_embedding" not in task.outputs or "sentence_embedding" not in outputs:
        raise OnnxpressError(f"The checks of {task.name} read {task.outputs[-1]}. Add it to --outputs.")
