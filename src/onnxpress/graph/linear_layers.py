"""A product of activations with a weight matrix, and the bias that follows it."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from onnxpress.graph.edit import Builder, constant, kind, made_by, operand, other_operand, sole_reader, stored_tensor
from onnxpress.runtime.tensors import Array


@dataclass(frozen=True)
class Linear:
    """`output = input @ weight + bias`, where nothing else reads the sum's first term."""

    node: ir.Node
    bias: ir.Value | None
    output: ir.Value

    @property
    def input(self) -> ir.Value:
        return operand(self.node, 0)

    @property
    def weight(self) -> ir.Value:
        return operand(self.node, 1)

    @property
    def bias_values(self) -> Array | None:
        return constant(self.bias)


def linear_at(node: ir.Node | None) -> Linear | None:
    if node is None or kind(node) != "MatMul":
        return None
    weight = stored_tensor(node.inputs[1])
    if weight is None or len(weight.shape) != 2:
        return None
    return Linear(node, *following_bias(node.outputs[0], weight.shape.numpy()[1]))


def following_bias(value: ir.Value, width: int) -> tuple[ir.Value | None, ir.Value]:
    """The vector that is added to `value` straight away, if any, and the value after that."""
    add = sole_reader(value, "Add")
    if add is not None and add.graph is value.graph:
        bias = other_operand(add, value)
        tensor = stored_tensor(bias)
        if tensor is not None and tensor.shape.numpy() == (width,):
            return bias, add.outputs[0]
    return None, value


def linear_behind(value: ir.Value) -> Linear | None:
    """The product whose output is `value`."""
    add = made_by(value, "Add")
    for candidate in add.inputs if add else [value]:
        found = linear_at(made_by(candidate, "MatMul"))
        if found is not None and found.output is value:
            return found
    return None


def add_product(build: Builder, x: ir.Value, weight: ir.Value, bias: ir.Value | Array | None) -> ir.Value:
    result = build.op("MatMul", x, weight)
    return result if bias is None else build.op("Add", result, bias)


def preceding_bias(value: ir.Value) -> tuple[ir.Value, ir.Value | None]:
    """`value` before a constant vector was added to it, and that vector, if one reader can add it instead."""
    add = made_by(value, "Add") if sole_reader(value) else None
    for bias in (operand(add, 1), operand(add, 0)) if add else ():
        tensor = stored_tensor(bias)
        if add and tensor is not None and len(tensor.shape) == 1 and tensor.size > 1:
            return other_operand(add, bias), bias
    return value, None
