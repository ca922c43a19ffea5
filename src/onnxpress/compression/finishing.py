"""Turn a rewritten float graph and a quantization plan into the final graph that is written to disk."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from onnxpress.graph.edit import CACHED_ATTENTION, kind
from onnxpress.graph.normalize import finish
from onnxpress.graph.ports import LONGEST_KEY, cache_pairs, keep_all_logits_by_default
from onnxpress.graph.shapes import Shapes
from onnxpress.graph.writing import WRITER_KEY
from onnxpress.quantization.apply import apply_plan
from onnxpress.quantization.half import narrow_ports, to_half
from onnxpress.quantization.plan import Plan, plain_plan, report_weights
from onnxpress.quantization.schemes import quantizes_activations
from onnxpress.quantization.settings import Settings
from onnxpress.quantization.sites import Role, find_weights
from onnxpress.results import WeightReport
from onnxpress.rewrites.lowering import lower
from onnxpress.rewrites.lowering.micro_batches import run_in_micro_batches, tokens_in_a_row
from onnxpress.rewrites.lowering.operators import fuse_skips
from onnxpress.targets import CPU, WEB


def finished(
    graph: ir.Model,
    settings: Settings,
    plan: Plan | None = None,
    find_overflows: Callable[[ir.Model], set[str]] | None = None,
) -> tuple[ir.Model, tuple[WeightReport, ...]]:
    """Return a copy of `graph` in its precision, lowered for its target. Weights are quantized lazily, on writing.

    `find_overflows` names the values of the lowered graph that are too large for fp16.
    """
    model = graph.clone()
    if settings.target.on_wasm:
        fuse_skips(model)  # this needs shapes, which quantized matmuls hide
    shapes, weights = Shapes(model), find_weights(model)
    longest = float(model.metadata_props.pop(LONGEST_KEY, "inf"))
    has_our_cache = any(kind(node) == CACHED_ATTENTION for node in model.graph)
    in_micro_batches = settings.independent_rows and settings.target is CPU and quantizes_activations(settings)
    matmul_weights = sum(weight.tensor.size for weight in weights if weight.has(Role.MATMUL))
    tokens = tokens_in_a_row(model, shapes, matmul_weights) if in_micro_batches else None
    plan = plan or plain_plan(weights, settings)
    apply_plan(model, plan, settings, shapes if settings.target.runtime_operators else None)
    lower(model, settings.target, exact=not any(choice.scheme for choice in plan.values()), longest=longest)
    inner = [value for node in model.graph for value in node.outputs if not value.is_graph_output()]
    for value in inner:  # rewrites change the shapes inside the graph, and runtimes work those out for themselves
        value.shape = None
    overflowing = find_overflows(model) if find_overflows and settings.precision.half else ()
    reports = report_weights(weights, plan, settings, to_half(model, settings, overflowing))
    if has_our_cache and settings.precision.half:
        narrow_ports(model, cache_pairs(model))
    if has_our_cache and settings.target.name != WEB.name:  # Transformers.js feeds only inputs without a default
        keep_all_logits_by_default(model)
    for value in inner:
        value.type = value.type if value.is_graph_output() else None
    if tokens is not None:
        run_in_micro_batches(model, tokens)
    model.metadata_props[WRITER_KEY] = settings.precision.name
    finish(model)
    return model, reports
