"""Shorten chains of reshapes and transposes to one node or none, and undo needless flattening."""

from __future__ import annotations

import onnx_ir as ir

from onnxpress.graph import dims
from onnxpress.graph.dims import Dim, Shape
from onnxpress.graph.edit import (
    RESHAPES,
    Builder,
    attribute,
    kind,
    made_by,
    operand,
    operands,
    replace,
    scalar,
    sort_and_prune,
    transpose_order,
)
from onnxpress.graph.shapes import Shapes
from onnxpress.rewrites.rewrite import replace_nodes

_VIEWS = (*RESHAPES, "Transpose")
_LONGEST_CHAIN = 10

# A factor of one of the source's axes: (2,) is all of axis 2, and (2, 0) and (2, 1) are its outer and inner parts.
Factor = tuple[tuple[int, ...], Dim]
Axes = list[list[Factor]]


def merge_views(model: ir.Model) -> int:
    shapes, build, count = Shapes(model), Builder(model), 0
    for node in reversed(list(model.graph)):
        if kind(node) not in _VIEWS or not _is_read(node):
            continue
        chain = [node]
        while len(chain) < _LONGEST_CHAIN and (previous := made_by(chain[0].inputs[0], *_VIEWS)):
            chain.insert(0, previous)
        for start in range(len(chain) - 1):
            if shortcut := _shortcut(build, shapes, chain[start:]):
                replace(node.outputs[0], shortcut)
                node.replace_input_with(0, None)
                count += 1
                break
    sort_and_prune(model)
    return count


def _is_read(node: ir.Node) -> bool:
    """Whether any node but a view needs the output. That is false inside a chain that has just been bypassed."""
    output = node.outputs[0]
    return output.is_graph_output() or any(kind(n) not in _VIEWS or _is_read(n) for n in output.consumers())


def _shortcut(build: Builder, shapes: Shapes, chain: list[ir.Node]) -> ir.Value | None:
    source = operand(chain[0], 0)
    before, after = shapes.of(source), shapes.of(chain[-1].outputs[0])
    if before is None or after is None:
        return None
    in_order = all(kind(node) != "Transpose" for node in chain)
    axes = None if in_order else follow_axes(before, chain, shapes)
    if axes is not None:
        order = [place for axis in axes for place, _ in axis]
        in_order = order == sorted(order)
    if in_order:
        target = dims.reshape_target(before, after)
        return source if before == after else None if target is None else build.op("Reshape", source, target)
    perm = _permutation(before, axes) if axes else None
    return None if perm is None else build.op("Transpose", source, perm=perm)


def follow_axes(shape: Shape, chain: list[ir.Node], shapes: Shapes) -> Axes | None:
    """Return the factors of the source's axes that make up each axis of the chain's output."""
    axes: Axes | None = [[] if dim == 1 else [((axis,), dim)] for axis, dim in enumerate(shape)]
    for node in chain:
        result = shapes.of(node.outputs[0])
        if axes is None or result is None:
            return None
        if kind(node) == "Transpose":
            axes = [axes[axis] for axis in transpose_order(node, len(axes))]
        else:
            axes = _regroup([factor for axis in axes for factor in axis], result)
    return axes


def _regroup(factors: list[Factor], shape: Shape) -> Axes | None:
    axes: Axes = []
    for missing in shape:
        axes.append([])
        while missing != 1:
            if not factors:
                return None
            place, size = factors.pop(0)
            if (rest := dims.quotient(missing, size)) is not None:
                axes[-1].append((place, size))
                missing = rest
            elif (rest := dims.quotient(size, missing)) is not None:
                axes[-1].append(((*place, 0), missing))
                factors.insert(0, ((*place, 1), rest))
                missing = 1
            else:
                return None
    return None if factors else axes


def _permutation(source: Shape, axes: Axes) -> list[int] | None:
    """Return the Transpose `perm` that equals the chain, or None if the chain splits or merges an axis."""
    if len(axes) != len(source):
        return None
    ones, perm = [axis for axis, dim in enumerate(source) if dim == 1], []
    for factors in axes:
        places = [place for place, _ in factors]
        origin = places[0][0] if places else ones.pop(0) if ones else None
        if origin is None or places != sorted(places) or any(place[0] != origin for place in places):
            return None
        if dims.product(size for _, size in factors) != source[origin]:
            return None
        perm.append(origin)
    return perm


def undo_flattening(model: ir.Model) -> int:
    """Undo the Flatten that old exporters put before a softmax or before indexing by row."""
    readers = [node for node in model.graph if kind(node) in _READERS and made_by(node.inputs[0], "Flatten")]
    return replace_nodes(model, readers, _unflattened)


def _unflattened(build: Builder, shapes: Shapes, node: ir.Node) -> ir.Value | None:
    flatten = made_by(node.inputs[0], "Flatten")
    return _READERS[kind(node)](build, shapes, node, flatten) if flatten else None


def _softmax(build: Builder, shapes: Shapes, node: ir.Node, flatten: ir.Node) -> ir.Value | None:
    # softmax(flatten(x)) == flatten(softmax(x)), and the flattening then cancels against the reshape that follows
    rank, axis = shapes.rank(flatten.inputs[0]), attribute(flatten, "axis", 1)
    if not rank or axis not in (-1, rank - 1) or attribute(node, "axis", -1) not in (-1, 1):
        return None
    return build.op("Flatten", build.op(kind(node), flatten.inputs[0], axis=-1), axis=axis)


def _row_indexing(build: Builder, shapes: Shapes, node: ir.Node, flatten: ir.Node) -> ir.Value | None:
    # flatten(x)[positions + arange(batch) * length] == x[arange(batch), positions], if no position leaves its row
    source, add = shapes.of(flatten.inputs[0]) or (), made_by(node.inputs[1], "Add")
    if add is None or len(source) != 3 or attribute(flatten, "axis", 1) != 2 or attribute(node, "axis", 0):
        return None
    for positions, offsets in (operands(add), operands(add)[::-1]):
        argmax, scaling = made_by(positions, "ArgMax"), made_by(offsets, "Mul")
        if not argmax or not scaling or not shapes.of(positions) == shapes.of(offsets) == source[:1]:
            continue
        searched, rows = shapes.of(argmax.inputs[0]), made_by(scaling.inputs[0], "Range")
        if not searched or searched[attribute(argmax, "axis", 0)] != source[1]:
            continue
        counts_rows = rows and scalar(rows.inputs[0]) == 0 and scalar(rows.inputs[2]) == 1
        if counts_rows and shapes.content(operand(scaling, 1)) == source[1:2]:
            picked = build.op("GatherND", flatten.inputs[0], build.op("Unsqueeze", positions, [1, 2]), batch_dims=1)
            return build.op("Squeeze", picked, [1])
    return None


_READERS = {"Softmax": _softmax, "LogSoftmax": _softmax, "Gather": _row_indexing}
