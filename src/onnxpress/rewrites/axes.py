"""Find the axes along which a node treats each position independently.

An axis of the output *passes* through a node when position i along it depends only on position i of the inputs.
Such a node can run on any subset of those positions. Row pruning and padding removal both rest on this.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator

import onnx_ir as ir

from onnxpress.graph import dims
from onnxpress.graph.dims import Shape
from onnxpress.graph.edit import (
    ATTENTION,
    ELEMENTWISE,
    LAST_AXIS_NORMS,
    REDUCTIONS,
    ROTARY,
    Builder,
    attribute,
    constant,
    integers,
    kind,
    optional,
    transpose_order,
)
from onnxpress.graph.shapes import Shapes
from onnxpress.rewrites.attention_node import BIAS, KEY, QUERY, REAL, VALUE

# Maps an input's index to its axis that becomes the output's axis. An input that is broadcast along it is left out.
Sources = dict[int, int]


def sources_of(node: ir.Node, axis: int, shapes: Shapes) -> Sources | None:
    """Return the input axes that `axis` of the node's outputs comes from, or None if the axis does not pass through."""
    result = shapes.of(node.outputs[0])
    inputs = {index: shapes.of(value) for index, value in enumerate(node.inputs) if value is not None}
    known = {index: shape for index, shape in inputs.items() if shape is not None}
    rule = _RULES.get(kind(node))
    if rule is None or result is None or len(known) < len(inputs):
        return None
    sources = rule(node, axis, known, result)
    if sources is None or any(known[index][source] != result[axis] for index, source in sources.items()):
        return None
    return sources


def traced(value: ir.Value, axis: int, shapes: Shapes) -> Iterator[tuple[ir.Value, int]]:
    """Yield `(value, axis)`, and the same pair for each ancestor that the axis passes back to."""
    pending, seen = [(value, axis)], {value}
    while pending:
        value, axis = pending.pop()
        yield value, axis
        node = value.producer()
        if node is None:
            continue
        for index, source_axis in (sources_of(node, axis, shapes) or {}).items():
            if (source := node.inputs[index]) is not None and source not in seen:
                seen.add(source)
                pending.append((source, source_axis))


def can_resize(node: ir.Node, axis: int, batch_axis: int | None, shapes: Shapes) -> bool:
    """Whether the node can be adapted to another length along `axis`, and to length 1 along `batch_axis`, if given."""
    if kind(node) == "Expand":
        target = constant(node.inputs[1])
        rank = shapes.rank(node.outputs[0]) or 0
        changed = [place - rank for place in (axis, batch_axis) if place is not None]
        return target is not None and all(-place > len(target) or target[place] == 1 for place in changed)
    return kind(node) != "Reshape" or _resized_target(node, axis, batch_axis, shapes) is not None


def resize(build: Builder, node: ir.Node, axis: int, batch_axis: int | None, shapes: Shapes) -> None:
    """Adapt a node that `can_resize` accepts. Call this before changing its inputs, which `shapes` must know."""
    if kind(node) == "Reshape":
        node.replace_input_with(1, build.constant(_resized_target(node, axis, batch_axis, shapes) or []))
        node.attributes.pop("allowzero", None)
    for value in node.outputs:
        if not value.is_graph_output():
            value.shape = None


def _resized_target(node: ir.Node, axis: int, batch_axis: int | None, shapes: Shapes) -> list[int] | None:
    wanted = list(shapes.of(node.outputs[0]) or ())
    wanted[axis] = dims.named("resized")
    if batch_axis is not None:
        wanted[batch_axis] = 1
    return dims.reshape_target(shapes.of(node.inputs[0]), tuple(wanted))


def _broadcast(node: ir.Node, axis: int, inputs: dict[int, Shape], result: Shape) -> Sources:
    aligned = {index: axis - len(result) + len(shape) for index, shape in inputs.items()}
    return {
        index: place
        for index, place in aligned.items()
        if place >= 0 and (inputs[index][place] != 1 or result[axis] == 1)
    }


def _norm(node: ir.Node, axis: int, inputs: dict[int, Shape], result: Shape) -> Sources | None:
    first = attribute(node, "axis", -1) % len(result)
    per_row_gain = any(len(shape) > len(result) - first for index, shape in inputs.items() if index)
    return {0: axis} if axis < first and not per_row_gain else None


def _reduction(node: ir.Node, axis: int, inputs: dict[int, Shape], result: Shape) -> Sources | None:
    reduced = {item % len(inputs[0]) for item in integers(node, 1, "axes") or ()}
    if not reduced:
        return None
    if attribute(node, "keepdims", 1):
        return None if axis in reduced else {0: axis}
    return {0: [item for item in range(len(inputs[0])) if item not in reduced][axis]}


def _matmul(node: ir.Node, axis: int, inputs: dict[int, Shape], result: Shape) -> Sources | None:
    if min(map(len, inputs.values())) < 2:
        return None
    if axis < len(result) - 2:
        return _broadcast(node, axis, inputs, result)
    return {0: len(inputs[0]) - 2} if axis == len(result) - 2 else {1: len(inputs[1]) - 1}


def _transpose(node: ir.Node, axis: int, inputs: dict[int, Shape], result: Shape) -> Sources:
    return {0: transpose_order(node, len(result))[axis]}


def _reshape(node: ir.Node, axis: int, inputs: dict[int, Shape], result: Shape) -> Sources | None:
    before = dims.product(result[:axis])
    places = [
        place
        for place, dim in enumerate(inputs[0])
        if dim == result[axis] and dims.product(inputs[0][:place]) == before
    ]
    return {0: axis if axis in places else places[0]} if places else None


def _squeeze(node: ir.Node, axis: int, inputs: dict[int, Shape], result: Shape) -> Sources | None:
    listed, longer = integers(node, 1, "axes"), max(len(result), len(inputs[0]))
    if listed is None:
        return None
    others = [place for place in range(longer) if place not in {item % longer for item in listed}]
    if kind(node) == "Squeeze":
        return {0: others[axis]}
    return {0: others.index(axis)} if axis in others else None


def _expand(node: ir.Node, axis: int, inputs: dict[int, Shape], result: Shape) -> Sources | None:
    place = axis - len(result) + len(inputs[0])
    return {0: place} if place >= 0 else None


def _concat_or_split(node: ir.Node, axis: int, inputs: dict[int, Shape], result: Shape) -> Sources | None:
    if axis == attribute(node, "axis", 0) % len(result):
        return None
    return dict.fromkeys(inputs if kind(node) == "Concat" else [0], axis)


def _slice(node: ir.Node, axis: int, inputs: dict[int, Shape], result: Shape) -> Sources | None:
    sliced = integers(node, 3, "axes")
    return None if sliced is None or axis in {item % len(result) for item in sliced} else {0: axis}


def _gather(node: ir.Node, axis: int, inputs: dict[int, Shape], result: Shape) -> Sources:
    first, count = attribute(node, "axis", 0) % len(inputs[0]), len(inputs[1])
    if axis < first:
        return {0: axis}
    return {1: axis - first} if axis < first + count else {0: axis - count + 1}


def _gather_elements(node: ir.Node, axis: int, inputs: dict[int, Shape], result: Shape) -> Sources:
    return {1: axis} if axis == attribute(node, "axis", 0) % len(result) else {0: axis, 1: axis}


def _attention(node: ir.Node, axis: int, inputs: dict[int, Shape], result: Shape) -> Sources | None:
    if axis == 2 or optional(node, REAL + 1) is not None:
        return None
    sources = {QUERY: 1} if axis else {index: 0 for index in (QUERY, KEY, VALUE, REAL) if index in inputs}
    if BIAS in inputs and inputs[BIAS][2 * axis] != 1:
        sources[BIAS] = 2 * axis
    return sources


def _rotary(node: ir.Node, axis: int, inputs: dict[int, Shape], result: Shape) -> Sources | None:
    # With position ids, ONNX Runtime rejects more tokens than the table has rows, which packing can produce.
    if axis not in (0, len(result) - 2) or 3 in inputs:
        return None
    place = int(axis > 0)
    return {0: axis} | {index: place for index in (1, 2) if inputs[index][place] != 1 or result[axis] == 1}


_RULES: dict[str, Callable[[ir.Node, int, dict[int, Shape], Shape], Sources | None]] = {
    **dict.fromkeys(ELEMENTWISE, _broadcast),
    **dict.fromkeys(LAST_AXIS_NORMS, _norm),
    **dict.fromkeys(REDUCTIONS, _reduction),
    "MatMul": _matmul,
    "Transpose": _transpose,
    "Reshape": _reshape,
    "Squeeze": _squeeze,
    "Unsqueeze": _squeeze,
    "Expand": _expand,
    "Concat": _concat_or_split,
    "Split": _concat_or_split,
    "Slice": _slice,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "RotaryEmbedding": _rotary,
    ROTARY: _rotary,
    ATTENTION: _attention,
}
