"""Rotary position embeddings."""

from __future__ import annotations

import onnx_ir as ir

from onnxpress.graph.edit import MICROSOFT, Builder, attribute, operands
from onnxpress.graph.shapes import Shapes
from onnxpress.targets import Target


def lower_rotary(build: Builder, node: ir.Node, target: Target, shapes: Shapes) -> ir.Value:
    (x, cos, sin), heads = operands(node), attribute(node, "heads")
    if not target.runtime_operators:
        cos, sin = (build.op("Unsqueeze", table, [2]) for table in (cos, sin))
        first, second = _halves(build, build.op("Reshape", x, [0, 0, heads, -1]), attribute(node, "size") // 2)
        turned = (
            build.op("Sub", build.op("Mul", first, cos), build.op("Mul", second, sin)),
            build.op("Add", build.op("Mul", second, cos), build.op("Mul", first, sin)),
        )
        return build.op("Reshape", build.op("Concat", *turned, axis=3), [0, 0, -1])
    # The kernel looks each position up in a table. Ours has a row for each token, so no table is stored, no length
    # is too long, and any scaling of the angles is in it already.
    tables = [build.op("Reshape", table, [-1, attribute(node, "size") // 2]) for table in (cos, sin)]
    if (shapes.of(cos) or (0,))[0] == 1:
        rows = build.constant([0])  # one number is where every sequence starts
    else:
        lengths = build.op("Gather", build.op("Shape", cos), [0, 1])
        rows = build.op("Reshape", build.op("Range", 0, build.size(tables[0], 0), 1), lengths)
    return build.op(f"{MICROSOFT}.RotaryEmbedding", x, rows, *tables)


def _halves(build: Builder, by_head: ir.Value, half: int) -> list[ir.Value]:
    return list(build.node("Split", by_head, [half, half], outputs=2, axis=3))
