"""Find, from the outputs back, the nodes whose results at padded positions nobody needs."""

from __future__ import annotations

from dataclasses import dataclass, field

import onnx_ir as ir

from onnxpress.graph.edit import FLOATS, is_used, kind, made_by, operand, optional
from onnxpress.graph.extract import upstream
from onnxpress.graph.operators import ATTENTION, ELEMENTWISE, RESHAPES
from onnxpress.graph.shapes import Shapes
from onnxpress.rewrites.attention_node import KEY, QUERY, REAL, VALUE
from onnxpress.rewrites.axes import can_resize, reaches, sources_of
from onnxpress.rewrites.selections import Selection, selection_at

Use = tuple[ir.Node, int]
Axes = tuple[int, int]  # of the batch, and of the positions
Entry = tuple[int | None, int]  # the same for an input, which may be without a batch axis
_FRONT = (0, 1)


@dataclass
class Region:
    real: ir.Value  # bool [batch, length]
    nodes: dict[ir.Node, Axes] = field(default_factory=dict)  # to run on packed tokens; the axes are their outputs'
    attentions: list[ir.Node] = field(default_factory=list)  # whose keys and values to pack
    entries: dict[Use, Entry] = field(default_factory=dict)  # inputs that must be packed
    selections: dict[ir.Node, Selection] = field(default_factory=dict)  # positions to keep even if they are padding
    pays: bool = True


def find_region(model: ir.Model, shapes: Shapes, real: ir.Value) -> Region:
    region, shape = Region(real), shapes.of(real) or ()
    masks = _mask_views(real, shapes)
    unneeded: dict[Use, Axes] = {}  # uses that ignore their value at padded positions

    def is_masked(node: ir.Node) -> bool:
        return kind(node) == ATTENTION and optional(node, REAL) is real

    def holds_tokens(value: ir.Value, axis: int) -> bool:
        if (shapes.of(value) or ())[:2] != shape or axis != 1:
            return False
        return reaches(value, axis, shapes, lambda node, its_axis: is_masked(node) and its_axis == 1)

    def unneeded_axes(value: ir.Value) -> set[Axes | None]:
        axes = {unneeded.get((reader, index)) for reader, index in value.uses()}
        if value.is_graph_output():  # promised to be zero there
            axes.add(_FRONT if value.dtype in FLOATS and holds_tokens(value, 1) else None)
        return axes

    for node in reversed(model.graph):
        votes = {axes for value in node.outputs if is_used(value) for axes in unneeded_axes(value)}
        axes = votes.pop() if len(votes) == 1 else None
        inputs: dict[int, Entry] | None = None
        if is_masked(node):
            region.attentions.append(node)
            inputs = dict.fromkeys((QUERY, KEY, VALUE) if axes == _FRONT else (KEY, VALUE), _FRONT)
            axes = axes if axes == _FRONT else None
        elif axes is not None:
            inputs = _row_wise_inputs(node, axes, shapes)
        if inputs is not None:
            region.nodes |= {} if axes is None else {node: axes}
            for index, (batch_axis, axis) in inputs.items():
                region.entries[node, index] = (batch_axis, axis)
                if batch_axis is not None and (shapes.of(node.inputs[index]) or ())[axis] == shape[1]:
                    unneeded[node, index] = (batch_axis, axis)
        elif (found := selection_at(node, shapes)) and holds_tokens(operand(node, 0), found[1]):
            # Positions that the model itself picks are not known before it has run.
            if not any(made_by(value, ATTENTION, "MatMul") for value in upstream([found[0].indices])):
                region.selections[node] = found[0]
                unneeded[node, 0] = _FRONT
        else:
            unneeded |= _masked_uses(node, masks, shapes)
    whole = [node for node in region.attentions if node not in region.nodes]
    # If every layer needs all its queries, packing only the keys would cost more than it saves.
    region.pays = len(whole) < len(region.attentions) or any(
        (shapes.of(node.outputs[0]) or ())[:2] != shape for node in whole
    )
    region.selections = {n: s for n, s in region.selections.items() if operand(n, 0).producer() in region.nodes}
    return region


def _row_wise_inputs(node: ir.Node, axes: Axes, shapes: Shapes) -> dict[int, Entry] | None:
    """The axes of each input that varies by row or position, if the node treats each token alone."""
    rows, positions = (sources_of(node, axis, shapes) for axis in axes)
    if rows is None or not positions or kind(node) == ATTENTION or not can_resize(node, axes[1], axes[0], shapes):
        return None
    inputs: dict[int, Entry] = {index: (rows.get(index), axis) for index, axis in positions.items()}
    for index in sorted(rows.keys() - positions.keys()):  # one value for each row, broadcast over its positions
        shape = shapes.of(node.inputs[index]) or ()
        if kind(node) not in ELEMENTWISE or len(shape) != shapes.rank(node.outputs[0]):
            return None
        if shape[rows[index]] != 1:
            inputs[index] = axes
    # With the tokens on its right, a product would need a whole matrix for each of them.
    return None if kind(node) == "MatMul" and 1 in inputs else inputs


def _mask_views(real: ir.Value, shapes: Shapes) -> dict[ir.Value, Axes]:
    """The values that are the mask in another type or shape, and so are zero at padded positions."""
    cast = made_by(real, "Cast")
    views = {real: _FRONT} | ({operand(cast, 0): _FRONT} if cast else {})
    pending = list(views)
    while pending:
        value = pending.pop()
        for node, index in value.uses():
            if index or kind(node) not in (*RESHAPES, "Cast", "Expand", "Transpose") or node.outputs[0] in views:
                continue
            passed = {}
            for axis in reversed(range(shapes.rank(node.outputs[0]) or 0)):
                passed[(sources_of(node, axis, shapes) or {}).get(0)] = axis
            if all(axis in passed for axis in views[value]):
                views[node.outputs[0]] = (passed[views[value][0]], passed[views[value][1]])
                pending.append(node.outputs[0])
    return views


def _masked_uses(node: ir.Node, masks: dict[ir.Value, Axes], shapes: Shapes) -> dict[Use, Axes]:
    """x * mask, mask @ x and where(mask, x, y) do not read x at padded positions."""
    if kind(node) == "MatMul" and masks.get(operand(node, 0)) == (0, 2) and shapes.rank(node.inputs[1]) == 3:
        same_batch = (shapes.of(node.inputs[0]) or ())[0] == (shapes.of(node.inputs[1]) or ())[0]
        return {(node, 1): _FRONT} if same_batch and shapes.rank(node.inputs[0]) == 3 else {}
    pairs = {"Mul": [(0, 1), (1, 0)], "Where": [(0, 1)]}.get(kind(node), [])
    for mask_index, index in pairs:
        mask = operand(node, mask_index)
        if kind(node) == "Where" and (inverted := made_by(mask, "Not")):
            mask, index = operand(inverted, 0), 2
        mask_shape, shape = shapes.of(mask), shapes.of(node.inputs[index])
        if mask not in masks or node.inputs[index] in masks or not mask_shape or len(shape or ()) != len(mask_shape):
            continue
        if shape and all(shape[axis] == mask_shape[axis] for axis in masks[mask]):
            return {(node, index): masks[mask]}
    return {}
