"""Export a job's model, and refuse a size limit that its weights cannot meet."""

from __future__ import annotations

import functools

from onnxpress.compression.rewriting import REWRITING_OPSET, keep_outputs
from onnxpress.compression.tuner import Goal
from onnxpress.errors import OnnxpressError
from onnxpress.evaluation.trials import Original
from onnxpress.export.source import Export
from onnxpress.figures import size
from onnxpress.graph.opsets import with_opset
from onnxpress.graph.ports import LONGEST_KEY
from onnxpress.pipeline.building.job import Job
from onnxpress.precisions import find_precision
from onnxpress.quantization.apply import needed_opset
from onnxpress.quantization.plan import plain_plan
from onnxpress.quantization.schemes import SCHEMES
from onnxpress.quantization.sites import Role, find_weights

_BITS = {scheme.name: scheme.bits for scheme in SCHEMES}


def export_original(job: Job) -> Original:
    """Export the model with the requested outputs, in an opset that supports every requested precision."""
    options, source, goals, export = job.options, job.source, job.goals, job.source.export()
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


def refuse_impossible_size(job: Job, original: Original) -> None:
    """Raise if the quantized weights alone exceed --max-size, since tuning can only make a file larger."""
    options, goals = job.options, job.goals
    if options.max_size is None:
        return
    weights = find_weights(original.export.graph)
    # Pruning may remove any linear layer, but leaves the embedding tables and the convolutions.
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
            "Raise it"
            if options.is_auto or _BITS.get(find_precision(name).scheme or "") == min(_BITS.values())
            else "Raise it, or choose a smaller --precision"
        )
        raise OnnxpressError(
            f"--max-size is {size(options.max_size)}, but this model's weights alone take {size(sizes[name])} in "
            f"{name}. {way_out}."
        )
