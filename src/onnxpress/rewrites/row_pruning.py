"""Compute only the rows and columns that are read: f(x)[i] == f(x[i]) wherever f treats positions independently."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import onnx_ir as ir

from onnxpress.graph.edit import Builder, is_used, kind, operand, replace, sort_and_prune, stored_tensor
from onnxpress.graph.extract import upstream
from onnxpress.graph.shapes import Shapes
from onnxpress.rewrites.axes import can_resize, resize, sources_of
from onnxpress.rewrites.cleanup import clean
from onnxpress.rewrites.rewrite import Context, Outcome, Rewrite
from onnxpress.rewrites.selections import Selection, respell_selections, selection_at

Use = tuple[ir.Node, int]


@dataclass(frozen=True)
class _Demand:
    """A reader needs only `selection` along `axis`."""

    selection: Selection
    axis: int
    batch_axis: int | None  # set for per-row selections, unless the value is the same for all rows


def prune_rows(model: ir.Model, context: Context) -> Outcome:
    respell_selections(model)
    shapes = Shapes(model)
    demands, pruned = _demands(model, shapes)
    count = sum(kind(node) == "MatMul" for node in pruned)
    if count:
        _prune(model, shapes, demands, pruned)
    clean(model, context)
    return Outcome(count)


def _demands(model: ir.Model, shapes: Shapes) -> tuple[dict[Use, _Demand], dict[ir.Node, _Demand]]:
    """Return the positions that each use needs, and the nodes whose readers all need the same few positions."""
    demands: dict[Use, _Demand] = {}
    pruned: dict[ir.Node, _Demand] = {}
    behind = functools.cache(lambda value: upstream([value]))
    for node in reversed(model.graph):
        outputs = [value for value in node.outputs if is_used(value)]
        wanted = {demands.get((reader, index)) for value in outputs for reader, index in value.uses()}
        demand = wanted.pop() if len(wanted) == 1 and not any(v.is_graph_output() for v in outputs) else None
        # A value cannot be pruned by indices that are computed from it.
        if demand and behind(demand.selection.indices).isdisjoint(outputs):
            passed = _passed_back(node, demand, shapes)
            if passed:
                pruned[node] = demand
                demands |= passed
                continue
        if found := selection_at(node, shapes):
            demands[node, 0] = _Demand(found[0], found[1], 0 if found[0].per_row else None)
    return demands, pruned


def _passed_back(node: ir.Node, demand: _Demand, shapes: Shapes) -> dict[Use, _Demand] | None:
    selection = demand.selection
    sources = sources_of(node, demand.axis, shapes)
    rows = {} if demand.batch_axis is None else sources_of(node, demand.batch_axis, shapes)
    if sources is None or rows is None or not can_resize(node, demand.axis, None, shapes):
        return None
    if selection.per_row and demand.batch_axis is None:
        return None
    # Columns picked while the model runs would copy a weight on every call, and keep it from being quantized.
    if kind(node) == "MatMul" and 1 in sources and stored_tensor(selection.indices) is None:
        return None
    for index, axis in sources.items():
        if rows.get(index) == axis:  # two axes of length 1 look alike
            return None
        shape = shapes.of(node.inputs[index]) or ()
        same_for_all_rows = selection.per_row and index not in rows
        if same_for_all_rows and not (axis > 0 and shape[0] == 1 and demand.batch_axis == 0):
            return None
        if same_for_all_rows and len(shape) < (shapes.rank(node.outputs[0]) or 0):
            return None
    return {(node, index): _Demand(selection, axis, rows.get(index)) for index, axis in sources.items()}


def _prune(model: ir.Model, shapes: Shapes, demands: dict[Use, _Demand], pruned: dict[ir.Node, _Demand]) -> None:
    build = Builder(model)

    @functools.cache
    def selected(value: ir.Value, demand: _Demand) -> ir.Value:
        return demand.selection.apply(build, value, shapes.rank(value) or 0, demand.axis, demand.batch_axis)

    for node, demand in pruned.items():
        resize(build, node, demand.axis, None, shapes)
    # Move each selection upstream: drop it at its old place, and apply it where a pruned node reads an unpruned value.
    moved = []
    for (node, index), demand in demands.items():
        source = operand(node, index)
        if node in pruned and source.producer() not in pruned:
            node.replace_input_with(index, selected(source, demand))
        elif node not in pruned and source.producer() in pruned:
            moved.append(node)
    for node in moved:
        replace(node.outputs[0], operand(node, 0))
    sort_and_prune(model)


REWRITE = Rewrite("row_pruning", "matmuls cut to the rows that are read", prune_rows)
