"""torch.split and its kin export as a sequence that is then taken apart. Make each part a plain slice."""

from __future__ import annotations

import onnx_ir as ir

from onnxpress.graph.edit import Builder, attribute, constant, kind, made_by, optional, replace, scalar, sort_and_prune
from onnxpress.graph.shapes import Shapes


def slice_sequences(model: ir.Model) -> int:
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
