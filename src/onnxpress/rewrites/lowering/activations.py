"""GELU, with the bias before it."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from onnxpress.graph.edit import MICROSOFT, Builder, attribute, operand
from onnxpress.graph.linear_layers import preceding_bias
from onnxpress.targets import Target

_GELU_OPSET = 20


def lower_gelu(build: Builder, node: ir.Node, target: Target, exact: bool) -> ir.Value:
    x, by_tanh = operand(node, 0), bool(attribute(node, "tanh"))
    dtype = x.dtype or ir.DataType.FLOAT
    if target.runtime_operators and dtype == ir.DataType.FLOAT:
        unbiased, bias = preceding_bias(x)
        if by_tanh or not exact:
            return build.op(f"{MICROSOFT}.FastGelu", unbiased, bias)
        return build.op(f"{MICROSOFT}.BiasGelu", unbiased, bias) if bias else build.op(f"{MICROSOFT}.Gelu", x)
    if build.opset >= _GELU_OPSET:
        return build.op("Gelu", x, approximate="tanh" if by_tanh else "none")

    def number(value: float) -> ir.Value:
        return build.constant(np.array(value, dtype.numpy()))

    if by_tanh:
        cubic = build.op("Add", x, build.op("Mul", build.op("Pow", x, number(3)), number(0.044715)))
        sign = build.op("Tanh", build.op("Mul", cubic, number(math.sqrt(2 / math.pi))))
    else:
        sign = build.op("Erf", build.op("Div", x, number(math.sqrt(2))))
    return build.op("Mul", build.op("Mul", x, build.op("Add", sign, number(1))), number(0.5))
