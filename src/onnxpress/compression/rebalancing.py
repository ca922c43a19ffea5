"""Put an equalisation into the float graph, folded into a neighbouring norm or weight wherever there is one."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxpress.compression.smoothing import Smoothing
from onnxpress.graph.edit import Builder, constant, kind, made_by, optional, other_operand, replace, weight_of
from onnxpress.graph.linear_layers import Linear, linear_behind
from onnxpress.graph.tensors import Scaled
from onnxpress.rewrites.scales import absorb, absorb_offsets
from onnxpress.runtime.tensors import Array


def rebalance(build: Builder, products: Sequence[Linear], equalisation: Smoothing) -> None:
    """`products` share their input, and each has a weight of its own. The graph's answers do not change."""
    offsets, factors = equalisation.offsets, equalisation.factors
    if factors is None:
        return
    x = products[0].input
    skip = _skip_connection(x, products)
    # For the moment, let one node be the only way from x to the products, and to a skip connection beside them.
    gate = build.op("Identity", x)
    for product in products:
        product.node.replace_input_with(0, gate)
        if offsets is not None:
            _add_to_bias(build, product, offsets @ weight_of(product.weight).numpy())
        product.weight.const_value = Scaled(weight_of(product.weight), factors, axis=0)
    if skip is not None:  # x == equalised * factors + offsets, and the offsets can ride on the other branch's bias
        add, branch = skip
        add.replace_input_with(add.inputs.index(x), build.op("Mul", gate, factors))
        if offsets is not None:
            _add_to_bias(build, branch, offsets)

    shifted = offsets is None or absorb_offsets(build, x, -offsets)
    scaled = absorb(build, x, 1 / factors)
    result = x if scaled else build.op("Mul", x, 1 / factors)
    if not shifted and offsets is not None:
        result = build.op("Sub", result, offsets / factors)
    result.dtype = ir.DataType.FLOAT
    replace(gate, result)
    build.graph.remove(gate.producer() or (), safe=True)


def _skip_connection(x: ir.Value, products: Sequence[Linear]) -> tuple[ir.Node, Linear] | None:
    """The Add that alone reads a norm's output besides `products`, and the product that it adds to it."""
    norm = made_by(x, "LayerNormalization")
    others = [node for node in x.consumers() if all(node is not product.node for product in products)]
    if norm is None or constant(optional(norm, 2)) is None or x.is_graph_output() or list(map(kind, others)) != ["Add"]:
        return None
    branch = linear_behind(other_operand(others[0], x))
    if branch is None or len(branch.output.uses()) > 1 or branch.output.is_graph_output() or branch.input is x:
        return None
    return others[0], branch


def _add_to_bias(build: Builder, product: Linear, amounts: Array) -> None:
    name = product.bias.name if product.bias else f"{product.weight.name}.bias"
    values = product.bias_values
    bias = build.weight(name or "", (amounts if values is None else values + amounts).astype(np.float32))
    add = product.output.producer()
    if product.bias is not None and add is not None:
        add.replace_input_with(add.inputs.index(product.bias), bias)
        return
    biased = build.op("Add", None, bias)
    biased.dtype = ir.DataType.FLOAT
    replace(product.output, biased)
    (biased.producer() or product.node).replace_input_with(0, product.output)
