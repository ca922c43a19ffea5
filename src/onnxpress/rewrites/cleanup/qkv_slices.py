"""Rewrite the various ways that exporters split a fused QKV projection as plain Slice and Split nodes."""

from __future__ import annotations

import onnx_ir as ir

from onnxpress.graph import dims
from onnxpress.graph.edit import (
    ATTENTION,
    Builder,
    attribute,
    constant,
    kind,
    made_by,
    operand,
    optional,
    plain_slice,
    replace,
    scalar,
    sole_reader,
    sort_and_prune,
    transpose_order,
    weight_of,
)
from onnxpress.graph.layers import linear_behind
from onnxpress.graph.shapes import Shapes
from onnxpress.rewrites.rewrite import replace_nodes


def slice_parts(model: ir.Model) -> int:
    """Where a linear layer's output is reshaped to [3, ...] and indexed, make each part a slice of its columns."""
    views = [node for node in model.graph if kind(node) == "Reshape" and linear_behind(operand(node, 0))]
    view_of = {node: view for view in views for node in _picks(view.outputs[0])}
    return replace_nodes(model, list(view_of), lambda build, shapes, node: _part(build, shapes, node, view_of[node]))


def split_parts(model: ir.Model) -> int:
    """Turn three slices that one attention reads into one Split, as if three linear layers had been merged."""
    build, count = None, 0
    for node in [node for node in model.graph if kind(node) == ATTENTION]:
        parts = [operand(node, index) for index in range(3)]
        slices = [cut for part in parts if (cut := made_by(part, "Slice")) and sole_reader(part)]
        source = operand(slices[0], 0) if len(slices) == 3 else None
        linear = linear_behind(source) if source else None
        if source is None or linear is None or any(cut.inputs[0] is not source for cut in slices):
            continue
        columns = range(weight_of(linear.weight).shape.numpy()[1])
        spans = [columns[at[1]] if (at := plain_slice(item)) and at[0] in (-1, 2) else range(0) for item in slices]
        if all(spans) and [column for span in spans for column in span] == list(columns):
            build = build or Builder(model)
            for old, new in zip(
                parts, build.node("Split", source, [*map(len, spans)], outputs=3, axis=-1), strict=True
            ):
                replace(old, new)
            count += 1
    if count:
        sort_and_prune(model)
    return count


def _picks(value: ir.Value) -> list[ir.Node]:
    """Return the readers of `value`, after at most one Transpose, if there are several and each picks one index."""
    readers = value.consumers()
    if len(readers) == 1 and kind(readers[0]) == "Transpose":
        readers = readers[0].outputs[0].consumers()
    return list(readers) if len(readers) > 1 and all(map(_place, readers)) else []


def _place(node: ir.Node) -> tuple[int, int] | None:
    """Return `(axis, index)` if `node` picks one constant index along one axis, else None."""
    if kind(node) == "Gather" and (index := constant(node.inputs[1], 1)) is not None and not index.ndim:
        return attribute(node, "axis", 0), int(index)
    cut = plain_slice(node)
    return (cut[0], cut[1].start) if cut and 0 <= cut[1].start == cut[1].stop - 1 else None


def _part(build: Builder, shapes: Shapes, node: ir.Node, view: ir.Node) -> ir.Value | None:
    # x.view(..., n, *rest)[..., i, :] == x[..., i * width : (i + 1) * width].view(..., *rest)
    source, split, place = shapes.of(view.inputs[0]), shapes.of(view.outputs[0]), _place(node)
    if not source or not split or place is None:
        return None
    transpose, outer = made_by(node.inputs[0], "Transpose"), len(source) - 1
    perm = transpose_order(transpose, len(split)) if transpose else list(range(len(split)))
    if split[:outer] != source[:outer] or perm[place[0]] != outer:
        return None
    count, rest = split[outer], [dim for dim in split[outer + 1 :] if isinstance(dim, int)]
    width = dims.product(split[outer + 1 :])
    if not isinstance(count, int) or not isinstance(width, int) or not rest or not -count <= place[1] < count:
        return None
    start = place[1] % count * width
    columns = build.op("Slice", view.inputs[0], [start], [start + width], [outer])
    result = build.op("Transpose", build.op("Reshape", columns, [0] * outer + [1, *rest]), perm=perm)
    return result if kind(node) == "Slice" else build.op("Squeeze", result, [place[0]])


def slice_sequences(model: ir.Model) -> int:
    """Replace SplitToSequence and SequenceAt, which torch.split exports as, with plain slices."""
    nodes = [node for node in model.graph if kind(node) == "SequenceAt"]
    if not nodes:
        return 0
    shapes, build = Shapes(model), Builder(model)
    count = sum(_slice(build, shapes, node) for node in nodes)
    sort_and_prune(model)
    return count


def _slice(build: Builder, shapes: Shapes, node: ir.Node) -> bool:
    # split(x, sizes)[i] == x[sum(sizes[:i]) : sum(sizes[: i + 1])]
    split, position = made_by(node.inputs[0], "SplitToSequence"), scalar(node.inputs[1])
    if split is None or position is None or (given := constant(optional(split, 1))) is None:
        return False
    axis, shape = attribute(split, "axis", 0), shapes.of(split.inputs[0])
    length = shape[axis] if shape else None
    if given.ndim:
        sizes = [int(size) for size in given]
    elif isinstance(length, int) and int(given) > 0:
        sizes = [min(int(given), length - start) for start in range(0, length, int(given))]
    else:
        return False
    if not -len(sizes) <= position < len(sizes):
        return False
    index = int(position) % len(sizes)
    start = sum(sizes[:index])
    replace(node.outputs[0], build.op("Slice", split.inputs[0], [start], [start + sizes[index]], [axis]))
    return True
