"""Norms, and the skip connections before them."""

from __future__ import annotations

import onnx_ir as ir

from onnxpress.graph.edit import Builder, attribute, kind, made_by, operand, operands, stored_tensor
from onnxpress.targets import Target

_RMS_NORM_OPSET = 23


def lower_rms_norm(build: Builder, node: ir.Node, target: Target) -> ir.Value:
    x, gain, epsilon = operand(node, 0), operand(node, 1), attribute(node, "epsilon")
    if target.runtime_operators:
        return build.op("SimplifiedLayerNormalization", x, gain, axis=-1, epsilon=epsilon)
    if build.opset >= _RMS_NORM_OPSET:
        return build.op("RMSNormalization", x, gain, axis=-1, epsilon=epsilon)
    variance = build.reduce("ReduceMean", build.op("Pow", x, 2.0), -1)
    return build.op("Mul", build.op("Div", x, build.op("Sqrt", build.op("Add", variance, epsilon))), gain)


def keep_skips_apart(model: ir.Model) -> None:
    """Spell a skip connection as Sum, which ONNX Runtime does not fuse with the norm that follows.

    It would fuse Add into SkipLayerNormalization, whose CPU kernel takes eight times as long as the two apart.
    """
    for node in model.graph:
        if kind(node) in ("LayerNormalization", "SimplifiedLayerNormalization"):
            add = made_by(node.inputs[0], "Add")
            if add is not None and all(stored_tensor(value) is None for value in operands(add)):
                add.op_type = "Sum"
