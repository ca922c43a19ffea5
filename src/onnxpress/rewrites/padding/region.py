"""Find the nodes whose results at padded positions are never used, working back from the outputs."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxpress.graph.edit import (
    ATTENTION,
    ELEMENTWISE,
    FLOATS,
    RESHAPES,
    is_used,
    kind,
    made_by,
    operand,
    operands,
    optional,
)
from onnxpress.graph.extract import inputs_behind, upstream
from onnxpress.graph.shapes import Shapes
from onnxpress.rewrites.attention_node import BIAS, KEY, QUERY, REAL, VALUE
from onnxpress.rewrites.axes import can_resize, sources_of, traced
from onnxpress.rewrites.masks.expressions import Reader
from onnxpress.rewrites.masks.padding import zero_at_padding
from onnxpress.rewrites.rewrite import Context
from onnxpress.rewrites.selections import Selection, selection_at

Use = tuple[ir.Node, int]
Axes = tuple[int, int]  # (batch axis, position axis)
Entry = tuple[int | None, int]  # an input's Axes, where the batch axis may be absent
_FRONT = (0, 1)


@dataclass
class Region:
    real: ir.Value  # bool [batch, length]
    nodes: dict[ir.Node, Axes] = field(default_factory=dict)  # the nodes to run on packed tokens, with output axes
    attentions: list[ir.Node] = field(default_factory=list)  # the attention nodes whose keys and values get packed
    entries: dict[Use, Entry] = field(default_factory=dict)  # inputs that must be packed
    selections: dict[ir.Node, Selection] = field(default_factory=dict)  # positions to keep even if they are padding
    # Uses that lead only to an attention's bias, with the axes along which padded positions are not read.
    for_biases: dict[Use, set[Axes]] = field(default_factory=dict)
    pays: bool = True  # packing saves more time than it costs


def find_region(model: ir.Model, shapes: Shapes, real: ir.Value, context: Context) -> Region:
    search = _Search(model, shapes, real, context)
    for node in reversed(model.graph):
        search.visit(node)
    region = search.region
    whole = [node for node in region.attentions if node not in region.nodes]
    # If every layer needs all its queries, packing only the keys would cost more than it saves.
    region.pays = len(whole) < len(region.attentions) or any(
        (shapes.of(node.outputs[0]) or ())[:2] != shapes.of(real) for node in whole
    )
    region.selections = {n: s for n, s in region.selections.items() if operand(n, 0).producer() in region.nodes}
    return region


class _Search:
    """Grows a `Region`. Nodes must be visited in reverse order, so that each comes after all its readers."""

    def __init__(self, model: ir.Model, shapes: Shapes, real: ir.Value, context: Context) -> None:
        self.region = Region(real)
        self._shapes, self._shape = shapes, shapes.of(real) or ()
        self._masks, self._is_exact = _mask_views(real, shapes, context), context.exact_at_padding
        self._unneeded: dict[Use, Axes] = {}  # uses that ignore their value at padded positions
        # For each node that selects tokens: its selection, and the axis of its input that holds the positions.
        self._selections = {node: found for node in model.graph if (found := self._token_selection(node))}
        # The selections' indices decide which tokens are packed, so nothing that computes them can be packed.
        self._before_packing = upstream(selection.indices for selection, _ in self._selections.values())

    def visit(self, node: ir.Node) -> None:
        votes = {axes for value in node.outputs if is_used(value) for axes in self._unneeded_axes(value)}
        uses = [use for value in node.outputs for use in value.uses()]
        tolerated = [self.region.for_biases[use] for use in uses if use in self.region.for_biases]
        agreed = len(votes) == 1 and all(votes <= axes for axes in tolerated)
        axes = next(iter(votes)) if agreed and self._before_packing.isdisjoint(node.outputs) else None
        if self._is_masked(node):
            self.region.attentions.append(node)
            if axes == _FRONT:
                self.region.nodes[node] = _FRONT
            self._enter(node, dict.fromkeys((QUERY, KEY, VALUE) if axes == _FRONT else (KEY, VALUE), _FRONT))
            bias = self._shapes.of(optional(node, BIAS)) or (1,) * 4
            unread = [(0, 3), (0, 2)] if axes == _FRONT else [(0, 3)]
            self.region.for_biases[node, BIAS] = {
                (0, axis) for _, axis in unread if (bias[0], bias[axis]) == self._shape
            }
        elif tolerated and not votes:
            self._pass_on(node, set.intersection(*tolerated))
        elif axes is not None and (inputs := _row_wise_inputs(node, axes, self._shapes)):
            self.region.nodes[node] = axes
            self._enter(node, inputs)
        elif node in self._selections:
            self.region.selections[node], axis = self._selections[node]
            self._unneeded[node, 0] = (0, axis)
        else:
            self._unneeded |= _masked_uses(node, self._masks, self._shapes)

    def _enter(self, node: ir.Node, inputs: Mapping[int, Entry]) -> None:
        for index, (batch_axis, axis) in inputs.items():
            self.region.entries[node, index] = (batch_axis, axis)
            if batch_axis is not None and (self._shapes.of(node.inputs[index]) or ())[axis] == self._shape[1]:
                self._unneeded[node, index] = (batch_axis, axis)

    def _pass_on(self, node: ir.Node, unread: set[Axes]) -> None:
        """Propagate a bias's unread axes to the node's inputs. A bias has two position axes, so it is never packed."""
        for batch_axis, axis in unread:
            rows, positions = (sources_of(node, item, self._shapes) or {} for item in (batch_axis, axis))
            for index in rows.keys() & positions.keys():
                self.region.for_biases.setdefault((node, index), set()).add((rows[index], positions[index]))

    def _unneeded_axes(self, value: ir.Value) -> set[Axes | None]:
        axes = {self._unneeded.get(use) for use in value.uses() if use not in self.region.for_biases}
        if value.is_graph_output():
            may_be_zeroed = not self._is_exact and value.dtype in FLOATS and self._holds_tokens(value)
            axes.add(_FRONT if may_be_zeroed else None)
        return axes

    def _token_selection(self, node: ir.Node) -> tuple[Selection, int] | None:
        found = selection_at(node, self._shapes)
        if found is None or found[1] == 0 or not self._holds_tokens(operand(node, 0), found[1]):
            return None
        # Positions that the model itself picks are not known before it has run.
        return None if any(made_by(v, ATTENTION, "MatMul") for v in upstream([found[0].indices])) else found

    def _is_masked(self, node: ir.Node) -> bool:
        return kind(node) == ATTENTION and optional(node, REAL) is self.region.real

    def _holds_tokens(self, value: ir.Value, place: int = 1) -> bool:
        """Whether axes 0 and `place` of `value` are the mask's, judged by data flow and not just by equal lengths."""
        shape = self._shapes.of(value) or ()
        if shape[:1] + shape[place : place + 1] != self._shape:
            return False
        sources = (source.producer() for source, axis in traced(value, place, self._shapes) if axis == 1)
        return any(node and self._is_masked(node) and _attends_to_itself(node, self._shapes) for node in sources)


def _attends_to_itself(attention: ir.Node, shapes: Shapes) -> bool:
    """Whether the node is self-attention. In cross-attention the queries have their own padding."""
    queries, keys = (set(traced(operand(attention, index), 1, shapes)) for index in (QUERY, KEY))
    return any(inputs_behind(value) for value, _ in queries & keys)


def _row_wise_inputs(node: ir.Node, axes: Axes, shapes: Shapes) -> dict[int, Entry] | None:
    """Return the axes of each input that varies by row or position, or None if the node mixes tokens."""
    rows, positions = (sources_of(node, axis, shapes) for axis in axes)
    if rows is None or not positions or kind(node) == ATTENTION or not can_resize(node, axes[1], axes[0], shapes):
        return None
    if any(rows.get(index) == axis for index, axis in positions.items()):  # two axes of length 1 look alike
        return None
    inputs: dict[int, Entry] = {index: (rows.get(index), axis) for index, axis in positions.items()}
    for index in sorted(rows.keys() - positions.keys()):  # one value for each row, broadcast over its positions
        shape = shapes.of(node.inputs[index]) or ()
        if kind(node) not in ELEMENTWISE or len(shape) != shapes.rank(node.outputs[0]):
            return None
        if shape[rows[index]] != 1:
            inputs[index] = axes
    # With the tokens on its right, a matmul would need a whole matrix for each of them.
    return None if kind(node) == "MatMul" and 1 in inputs else inputs


def _mask_views(real: ir.Value, shapes: Shapes, context: Context) -> dict[ir.Value, Axes]:
    """Find the casts and reshapes of the mask, which are zero at padded positions, and the axes of each."""
    batch, length = shapes.of(real) or ()
    is_real = Reader(shapes, (), batch, length, length).keys(real)
    # Where `a or b` is false, so is `a`.
    narrower = operands(either)[:1] if (either := made_by(real, "Or")) else []
    views = dict.fromkeys([real, *narrower, *zero_at_padding(is_real, context.binary_inputs)], _FRONT)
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
    """Find the uses that ignore padded positions: x in `x * mask`, `mask @ x` and `where(mask, x, y)`."""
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
