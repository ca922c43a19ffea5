"""Give every product with a weight one spelling: MatMul and Add, on an input that keeps its leading axes."""

from __future__ import annotations

import onnx_ir as ir

from onnxpress.graph import dims
from onnxpress.graph.edit import Builder, attribute, kind, made_by, operand, optional, replace, stored_tensor, tidy
from onnxpress.graph.products import add_product, product_at
from onnxpress.graph.shapes import Shapes


def plain_products(model: ir.Model) -> int:
    shapes, build = Shapes(model), Builder(model)
    count = sum(_from_gemm(build, node) or _unflatten(build, shapes, node) for node in list(model.graph))
    tidy(model)
    return count


def _from_gemm(build: Builder, node: ir.Node) -> bool:
    if kind(node) != "Gemm" or stored_tensor(node.inputs[1]) is None:
        return False
    if attribute(node, "transA", 0) or attribute(node, "alpha", 1.0) != 1 or attribute(node, "beta", 1.0) != 1:
        return False
    weight = build.op("Transpose", node.inputs[1], perm=[1, 0]) if attribute(node, "transB", 0) else operand(node, 1)
    replace(node.outputs[0], add_product(build, operand(node, 0), weight, optional(node, 2)))
    return True


def _unflatten(build: Builder, shapes: Shapes, node: ir.Node) -> bool:
    # flatten(x) @ W == flatten(x @ W), and the flattening then cancels against the reshape that follows
    product = product_at(node)
    flatten = made_by(product.input, "Reshape", "Flatten") if product else None
    if product is None or flatten is None:
        return False
    wide, flat, result = shapes.of(flatten.inputs[0]), shapes.of(product.input), shapes.of(product.output)
    if not wide or not flat or not result or len(flat) != 2 or len(wide) < 3 or wide[-1] != flat[-1]:
        return False
    target = dims.reshape_target(None, result)
    replace(
        product.output,
        build.op("Reshape", add_product(build, operand(flatten, 0), product.weight, product.bias), target),
    )
    return True
