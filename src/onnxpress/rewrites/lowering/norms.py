"""Norms, and the skip connections before them."""

from __future__ import annotations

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
from onnxpress.graph.shapes import Shapes
from onnxpress.targets import Target

_RMS_NORM_OPSET = 23
_USUAL_EPSILON = 1e-5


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


def fuse_skips(model: ir.Model) -> None:
    """On a GPU each node costs a launch, and a skip connection with its norm is one kernel."""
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
