"""One product that gives Q, K and V is often viewed as [3, ...] and indexed. Make each part a slice of its columns."""

from __future__ import annotations

import onnx_ir as ir

from onnxpress.graph import dims
from onnxpress.graph.edit import (
    Builder,
    attribute,
    constant,
    integers,
    kind,
    made_by,
    operand,
    optional,
    replace,
    tidy,
)
from onnxpress.graph.products import product_behind
from onnxpress.graph.shapes import Shapes


def slice_parts(model: ir.Model) -> int:
    views = [node for node in model.graph if kind(node) == "Reshape" and product_behind(operand(node, 0))]
    picks = [(node, view) for view in views for node in _picks(view.outputs[0])]
    if not picks:
        return 0
    shapes, build = Shapes(model), Builder(model)
    results = [(node.outputs[0], result) for node, view in picks if (result := _part(build, shapes, node, view))]
    for old, new in results:
        replace(old, new)
    tidy(model)
    return len(results)


def _picks(value: ir.Value) -> list[ir.Node]:
    """Its readers, after at most one transpose, if there are several and they all index it."""
    readers = value.consumers()
    if len(readers) == 1 and kind(readers[0]) == "Transpose":
        readers = readers[0].outputs[0].consumers()
    return list(readers) if len(readers) > 1 and all(map(_place, readers)) else []


def _place(node: ir.Node) -> tuple[int, int] | None:
    """The axis along which `node` takes one position, and that position."""
    if kind(node) == "Gather" and (index := constant(node.inputs[1], 1)) is not None and not index.ndim:
        return attribute(node, "axis", 0), int(index)
    if kind(node) != "Slice" or (optional(node, 4) is not None and integers(node, 4, "steps") != [1]):
        return None
    starts, stops, axes = (integers(node, index, name) for index, name in enumerate(("starts", "ends", "axes"), 1))
    return (axes[0], starts[0]) if axes and starts and starts[0] >= 0 and stops == [starts[0] + 1] else None


def _part(build: Builder, shapes: Shapes, node: ir.Node, view: ir.Node) -> ir.Value | None:
    # x.view(..., n, *rest)[..., i, :] == x[..., i * width : (i + 1) * width].view(..., *rest)
    source, split, place = shapes.of(view.inputs[0]), shapes.of(view.outputs[0]), _place(node)
    if not source or not split or place is None:
        return None
    transpose, outer = made_by(node.inputs[0], "Transpose"), len(source) - 1
    perm = list(attribute(transpose, "perm", range(len(split))[::-1]) if transpose else range(len(split)))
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
