"""Remove no-ops, and merge duplicate nodes by common subexpression elimination (CSE)."""

from __future__ import annotations

import onnx_ir as ir
from onnx_ir.passes.common import CommonSubexpressionEliminationPass, DeduplicateInitializersPass

from onnxpress.graph.edit import (
    RESHAPES,
    Builder,
    attribute,
    constant,
    integers,
    kind,
    operand,
    optional,
    other_operand,
    replace,
    scalar,
    sort_and_prune,
)
from onnxpress.graph.shapes import Shapes

_NEUTRAL = {"Add": 0, "Sub": 0, "Or": 0, "Mul": 1, "Div": 1, "Pow": 1, "And": 1}
_COMMUTING = ("Add", "Or", "Mul", "And")


def drop_no_ops(model: ir.Model) -> int:
    shapes, build, count = Shapes(model), Builder(model), 0
    for node in list(model.graph):
        output, same = node.outputs[0], _unchanged_input(node, shapes)
        if same is not None and not (output.is_graph_output() and _needs_a_copy(same)):
            replace(output, same)
        elif kind(node) == "CastLike" and output.dtype is not None:
            replace(output, build.cast(operand(node, 0), output.dtype))
        else:
            continue
        count += 1
    sort_and_prune(model)
    return count


def eliminate_common_subexpressions(model: ir.Model) -> None:
    DeduplicateInitializersPass(size_limit=16)(model)
    CommonSubexpressionEliminationPass()(model)
    sort_and_prune(model)


def _needs_a_copy(value: ir.Value) -> bool:
    return value.producer() is None or value.is_graph_output()


def _unchanged_input(node: ir.Node, shapes: Shapes) -> ir.Value | None:
    operator, first = kind(node), optional(node, 0)
    if first is None:
        return None
    if operator == "Identity" or (operator == "Concat" and len(node.inputs) == 1):
        return first
    if operator == "Cast":
        return first if attribute(node, "to") == first.dtype else None
    if operator == "Dropout":
        training = optional(node, 2) is not None and scalar(node.inputs[2]) != 0
        return None if training or any(mask.uses() for mask in node.outputs[1:]) else first
    if operator == "Pad":
        return first if set(integers(node, 1, "pads") or ()) == {0} else None
    if operator == "Transpose":
        perm = attribute(node, "perm")
        return first if perm is not None and list(perm) == sorted(perm) else None
    shape = shapes.of(node.outputs[0])
    if shape is None:
        return None
    forwards = operator == "Slice" and (optional(node, 4) is None or set(integers(node, 4, "steps") or [0]) == {1})
    if operator in RESHAPES or operator in ("Expand", "Tile") or forwards:
        return first if shapes.of(first) == shape else None
    if operator in _NEUTRAL:
        for value in (first, operand(node, 1)) if operator in _COMMUTING else (first,):
            other = constant(other_operand(node, value), 1)
            if other is not None and (other == _NEUTRAL[operator]).all() and shapes.of(value) == shape:
                return value
    return None
