"""Undo the Flatten that old exporters put before a softmax or before indexing by row."""

from __future__ import annotations

import onnx_ir as ir

from onnxpress.graph.edit import Builder, attribute, kind, made_by, operand, operands, replace, scalar, sort_and_prune
from onnxpress.graph.shapes import Shapes


def undo_flattening(model: ir.Model) -> int:
    readers = [node for node in model.graph if kind(node) in _READERS and made_by(node.inputs[0], "Flatten")]
    if not readers:
        return 0
    shapes, build = Shapes(model), Builder(model)
    results = []
    for node in readers:
        flatten = made_by(node.inputs[0], "Flatten")
        if flatten and (result := _READERS[kind(node)](build, shapes, node, flatten)):
            results.append((node.outputs[0], result))
    for old, new in results:
        replace(old, new)
    sort_and_prune(model)
    return len(results)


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
