"""Lower GELU, norms and rotary embeddings, and control how skip connections fuse with norms."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from onnxpress.graph.edit import (
    MICROSOFT,
    Builder,
    attribute,
    is_used,
    kind,
    made_by,
    operand,
    operands,
    replace,
    sole_reader,
    sort_and_prune,
    stored_tensor,
)
from onnxpress.graph.layers import preceding_bias
from onnxpress.graph.shapes import Shapes
from onnxpress.targets import Target

_GELU_OPSET = 20

_RMS_NORM_OPSET = 23
_USUAL_EPSILON = 1e-5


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


def lower_rms_norm(build: Builder, node: ir.Node, target: Target) -> ir.Value:
    x, gain, epsilon = operand(node, 0), operand(node, 1), attribute(node, "epsilon")
    if target.runtime_operators:
        return build.op("SimplifiedLayerNormalization", x, gain, axis=-1, epsilon=epsilon)
    if build.opset >= _RMS_NORM_OPSET:
        return build.op("RMSNormalization", x, gain, axis=-1, epsilon=epsilon)
    variance = build.reduce("ReduceMean", build.op("Pow", x, 2.0), -1)
    return build.op("Mul", build.op("Div", x, build.op("Sqrt", build.op("Add", variance, epsilon))), gain)


def keep_skips_apart(model: ir.Model) -> None:
    """Turn a skip connection's Add into Sum, which ONNX Runtime does not fuse with the norm that follows.

    It would fuse Add into SkipLayerNormalization, whose CPU kernel takes eight times as long as the two apart.
    """
    for node in model.graph:
        if kind(node) in ("LayerNormalization", "SimplifiedLayerNormalization"):
            add = made_by(node.inputs[0], "Add")
            if add is not None and all(stored_tensor(value) is None for value in operands(add)):
                add.op_type = "Sum"


def fuse_skips(model: ir.Model) -> None:
    """Fuse each skip connection with its layer norm, for targets where every node has a high fixed cost."""
    shapes, build = Shapes(model), Builder(model)
    for node in reversed(list(model.graph)):
        add = made_by(node.inputs[0], "Add") if kind(node) == "LayerNormalization" else None
        if add is None or not sole_reader(add.outputs[0]) or attribute(node, "axis", -1) not in (-1, 2):
            continue
        first, second = (shapes.of(value) for value in add.inputs)
        if first == second and len(first or ()) == 3 and not any(map(is_used, node.outputs[1:])):
            epsilon = attribute(node, "epsilon", _USUAL_EPSILON)
            fused = build.op(f"{MICROSOFT}.SkipLayerNormalization", *add.inputs, *node.inputs[1:], epsilon=epsilon)
            replace(node.outputs[0], fused)
    sort_and_prune(model)


def lower_rotary(build: Builder, node: ir.Node, target: Target, shapes: Shapes) -> ir.Value:
    (x, cos, sin), heads = operands(node), attribute(node, "heads")
    if not target.runtime_operators:
        cos, sin = (build.op("Unsqueeze", table, [2]) for table in (cos, sin))
        by_head, half = build.op("Reshape", x, [0, 0, heads, -1]), attribute(node, "size") // 2
        first, second = build.node("Split", by_head, [half, half], outputs=2, axis=3)
        turned = (
            build.op("Sub", build.op("Mul", first, cos), build.op("Mul", second, sin)),
            build.op("Add", build.op("Mul", second, cos), build.op("Mul", first, sin)),
        )
        return build.op("Reshape", build.op("Concat", *turned, axis=3), [0, 0, -1])
    # The kernel looks each position up in tables of cos and sin. These are computed per call with a row for each
    # token, so the file stores no table, there is no length limit, and any scaling of the angles is already applied.
    tables = [build.op("Reshape", table, [-1, attribute(node, "size") // 2]) for table in (cos, sin)]
    if (shapes.of(cos) or (0,))[0] == 1:
        rows = build.constant([0])  # a single position id is the offset at which every sequence starts
    else:
        lengths = build.sizes(cos, 0, 1)
        rows = build.op("Reshape", build.op("Range", 0, build.size(tables[0], 0), 1), lengths)
    return build.op(f"{MICROSOFT}.RotaryEmbedding", x, rows, *tables)
