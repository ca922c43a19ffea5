"""Match linear layers and convolutions whose weights are constants."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxpress.graph.edit import (
    Builder,
    attribute,
    constant,
    has_one_use,
    kind,
    made_by,
    operand,
    optional,
    other_operand,
    sole_reader,
    stored_tensor,
    weight_of,
)
from onnxpress.graph.tensors import Chunked, Scaled, View
from onnxpress.runtime.tensors import Array


@dataclass(frozen=True)
class Linear:
    """A linear layer: `output = input @ weight + bias`, where only the bias's Add reads the matmul's result."""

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
    return Linear(node, *following_vector(node.outputs[0], weight.shape.numpy()[1]))


def following_vector(value: ir.Value, width: int, operator: str = "Add") -> tuple[ir.Value | None, ir.Value]:
    """Return the constant vector that `operator` applies to `value` next and the result, or else `(None, value)`."""
    add = sole_reader(value, operator)
    if add is not None and add.graph is value.graph:
        bias = other_operand(add, value)
        tensor = stored_tensor(bias)
        if tensor is not None and tensor.shape.numpy() == (width,):
            return bias, add.outputs[0]
    return None, value


def own_linear_at(node: ir.Node | None) -> Linear | None:
    """Return the fp32 linear layer at `node` if its weight can be edited: no other layer shares it, as ALBERT's do."""
    linear = linear_at(node)
    is_own = linear and sole_reader(linear.weight) and weight_of(linear.weight).dtype == ir.DataType.FLOAT
    return linear if is_own else None


def linear_behind(value: ir.Value) -> Linear | None:
    """The linear layer whose output is `value`."""
    add = made_by(value, "Add")
    for candidate in add.inputs if add else [value]:
        found = linear_at(made_by(candidate, "MatMul"))
        if found is not None and found.output is value:
            return found
    return None


def add_linear(build: Builder, x: ir.Value, weight: ir.Value, bias: ir.Value | Array | None) -> ir.Value:
    result = build.op("MatMul", x, weight)
    return result if bias is None else build.op("Add", result, bias)


def preceding_bias(value: ir.Value) -> tuple[ir.Value, ir.Value | None]:
    """Split `value = x + bias` into `(x, bias)` if it has one reader and a constant bias, else `(value, None)`."""
    add = made_by(value, "Add") if sole_reader(value) else None
    for bias in (operand(add, 1), operand(add, 0)) if add else ():
        tensor = stored_tensor(bias)
        if add and tensor is not None and len(tensor.shape) == 1 and tensor.size > 1:
            return other_operand(add, bias), bias
    return value, None


@dataclass(frozen=True)
class Convolution:
    """An fp32 convolution with a constant bias, and a constant kernel that nothing else reads."""

    node: ir.Node

    @property
    def name(self) -> str:
        """The name of the convolution's weight."""
        return operand(self.node, 1).name or ""

    @property
    def input(self) -> ir.Value:
        return operand(self.node, 0)

    @property
    def output(self) -> ir.Value:
        return self.node.outputs[0]

    @property
    def kernel(self) -> Chunked:
        """The weight, of shape [output channels, input channels per group, *kernel size]."""
        return weight_of(operand(self.node, 1))

    @property
    def channels(self) -> int:
        return self.kernel.height

    @property
    def groups(self) -> int:
        return int(attribute(self.node, "group", 1))

    @property
    def is_depthwise(self) -> bool:
        """Whether each output channel depends only on the same channel of the input."""
        return self.groups == self.channels > 1 and self.kernel.dims[1] == 1

    @property
    def bias(self) -> Array:
        values = constant(optional(self.node, 2))
        return np.zeros(self.channels, np.float32) if values is None else values

    def set_bias(self, bias: ir.Value) -> None:
        self.node.resize_inputs(3)
        self.node.replace_input_with(2, bias)

    def scale_outputs(self, build: Builder, factors: Array, offsets: Array | float = 0) -> None:
        """Make each output channel `factors` times what it was, plus `offsets`."""
        operand(self.node, 1).const_value = Scaled(self.kernel, factors, axis=0)
        self.set_bias(build.weight(f"{self.name}.bias", (self.bias * factors + offsets).astype(np.float32)))

    def scale_inputs(self, factors: Array) -> None:
        """Fold a multiplication of each input channel by its factor into the kernel."""
        by_group = factors.astype(np.float32).reshape(self.groups, -1)
        operand(self.node, 1).const_value = _ScaledByGroup(self.kernel, by_group)


def convolution_at(node: ir.Node | None) -> Convolution | None:
    if node is None or kind(node) != "Conv":
        return None
    weight, bias = operand(node, 1), optional(node, 2)
    kernel = stored_tensor(weight)
    if kernel is None or kernel.dtype != ir.DataType.FLOAT or not kernel.size or len(kernel.shape) < 3:
        return None
    return Convolution(node) if has_one_use(weight) and (bias is None or constant(bias) is not None) else None


class _ScaledByGroup(View):
    def __init__(self, kernel: Chunked, factors: Array) -> None:
        super().__init__(kernel, kernel.dtype, kernel.dims)
        self._factors = factors

    def _tile(self, rows: slice, columns: slice) -> Array:
        groups = np.arange(rows.start, rows.stop) // (self.height // len(self._factors))
        channels = np.arange(columns.start, columns.stop) // (self.width // self.dims[1])
        tile: Array = self.base.read(rows, columns) * self._factors[:, channels][groups]
        return tile
