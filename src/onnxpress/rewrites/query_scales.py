"""A scale for each head, as cosine attention learns, moves from the scores to the queries."""

from __future__ import annotations

import onnx_ir as ir

from onnxpress.graph.edit import Builder, kind, operand, other_operand, replace, scalar, sole_reader, stored_tensor
from onnxpress.graph.shapes import Shapes


def scale_queries(model: ir.Model) -> int:
    # (q @ k) * s == (q * s) @ k, where s is the same for every key
    shapes, build, count = Shapes(model), Builder(model), 0
    for node in reversed(list(model.graph)):
        scores = node.outputs[0]
        scaling = sole_reader(scores, "Mul") if kind(node) == "MatMul" else None
        if scaling is None or any(stored_tensor(value) is not None for value in node.inputs):
            continue
        scale = other_operand(scaling, scores)
        by_head = scalar(scale) is None and (shapes.of(scale) or ())[-2:] == (1, 1)
        if by_head and all((shapes.rank(value) or 0) > 2 for value in node.inputs):
            queries = build.op("Mul", operand(node, 0), scale)
            replace(scaling.outputs[0], build.op("MatMul", queries, operand(node, 1)))
            count += 1
    return count
