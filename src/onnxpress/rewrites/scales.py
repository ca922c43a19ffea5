"""Fold a multiplication by constant per-channel factors into the weights that produce the value."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxpress.graph.edit import (
    ATTENTION,
    CACHED_ATTENTION,
    RMS_NORM,
    Builder,
    attribute,
    constant,
    has_one_use,
    integers,
    kind,
    operand,
    operands,
    optional,
    other_operand,
    replace,
    weight_of,
)
from onnxpress.graph.layers import linear_behind
from onnxpress.graph.shapes import Shapes
from onnxpress.graph.tensors import Scaled
from onnxpress.rewrites.attention_node import VALUE
from onnxpress.rewrites.rewrite import Context, Outcome, Rewrite
from onnxpress.runtime.tensors import Array


def fold_scales(model: ir.Model, context: Context) -> Outcome:
    shapes, build, count = Shapes(model), Builder(model), 0
    for node in list(model.graph):
        for value in (operand(node, 0), operand(node, 1)) if kind(node) == "Mul" else ():
            factors, shape = constant(other_operand(node, value)), shapes.of(value)
            if factors is None or not shape or shape != shapes.of(node.outputs[0]) or not isinstance(shape[-1], int):
                continue
            along_channels = factors.size == 1 or factors.size == factors.shape[-1]
            if along_channels and absorb(build, value, np.broadcast_to(factors.reshape(-1), shape[-1])):
                replace(node.outputs[0], value)
                node.resize_inputs(0)
                count += 1
                break
    return Outcome(count)


def absorb(build: Builder, value: ir.Value, factors: Array) -> bool:
    """Multiply `value` along its last axis by folding `factors` into the weights that produce it.

    Returns False, with nothing changed, if that is not possible.
    """
    node = value.producer()
    if node is None or not has_one_use(value) or value.dtype != ir.DataType.FLOAT:
        return False
    if linear := linear_behind(value):  # (x @ W + b) * s == x @ (W * s) + b * s
        if not has_one_use(linear.weight):
            return False
        linear.weight.const_value = Scaled(weight_of(linear.weight), factors, axis=1)
        if linear.bias is not None:
            _scale_input(build, node, node.inputs.index(linear.bias), factors)
        return True
    if kind(node) in ("LayerNormalization", RMS_NORM):
        indices = [index for index in (1, 2) if optional(node, index) is not None]
        if any(np.shape(np.asarray(constant(node.inputs[index]))) != factors.shape for index in indices):
            return False
        for index in indices:
            _scale_input(build, node, index, factors)
        return True
    if (shared := _for_values(node, factors)) is not None:  # attention's output is linear in its values
        return absorb(build, operand(node, VALUE), shared)
    if (widened := _across_split(node, value, factors, 1)) is not None:
        return absorb(build, operand(node, 0), widened)
    if kind(node) == "Relu" and (factors > 0).all():
        return absorb(build, operand(node, 0), factors)
    if kind(node) == "Mul" and node.inputs[0] is not node.inputs[1]:  # a gate
        gated = [found for source in operands(node) if (found := linear_behind(source))]
        return any(weight_of(p.weight).width == len(factors) and absorb(build, p.output, factors) for p in gated)
    return False


def absorb_offsets(build: Builder, value: ir.Value, offsets: Array) -> bool:
    """Add `offsets` to `value` by folding them into the bias that produces it. Return False if that is impossible."""
    node = value.producer()
    if node is None or not has_one_use(value):
        return False
    if (linear := linear_behind(value)) and linear.bias is not None:
        _set_input(build, node, node.inputs.index(linear.bias), weight_of(linear.bias).numpy() + offsets)
        return True
    if kind(node) == "LayerNormalization" and (bias := constant(optional(node, 2))) is not None:
        _set_input(build, node, 2, bias + offsets)
        return True
    if (shared := _for_values(node, offsets)) is not None:  # attention's weights sum to 1
        return absorb_offsets(build, operand(node, VALUE), shared)
    widened = _across_split(node, value, offsets, 0)
    return widened is not None and absorb_offsets(build, operand(node, 0), widened)


def foldable(value: ir.Value, numbers: Array) -> Array:
    """Average per-channel `numbers` over the query heads that share a value head, so that `value` can absorb them."""
    by_group = _by_group(value.producer(), numbers)
    return numbers if by_group is None else np.broadcast_to(by_group.mean(1, keepdims=True), by_group.shape).flatten()


def _for_values(node: ir.Node, numbers: Array) -> Array | None:
    """Map per-channel `numbers` from attention's output to its values. Return None if grouped heads disagree."""
    by_group = _by_group(node, numbers)
    return by_group[:, 0].flatten() if by_group is not None and (by_group == by_group[:, :1]).all() else None


def _by_group(node: ir.Node | None, numbers: Array) -> Array | None:
    if node is None or kind(node) not in (ATTENTION, CACHED_ATTENTION):
        return None
    return numbers.reshape(-1, attribute(node, "group"), attribute(node, "value_size"))


def _across_split(node: ir.Node, part: ir.Value, numbers: Array, neutral: int) -> Array | None:
    """Extend per-channel `numbers` from one output of a last-axis Split to its input, filling with `neutral`."""
    sizes = integers(node, 1, "split") if kind(node) == "Split" and attribute(node, "axis") == -1 else None
    if not sizes:
        return None
    parts = zip(node.outputs, sizes, strict=True)
    return np.concatenate([numbers if value is part else np.full(size, neutral) for value, size in parts])


def _scale_input(build: Builder, node: ir.Node, index: int, factors: Array) -> None:
    _set_input(build, node, index, weight_of(operand(node, index)).numpy() * factors)


def _set_input(build: Builder, node: ir.Node, index: int, numbers: Array) -> None:
    old = operand(node, index)
    if len(old.uses()) == 1:
        old.const_value = ir.Tensor(numbers.astype(np.float32))
    else:
        node.replace_input_with(index, build.weight(old.name or "", numbers.astype(np.float32)))


REWRITE = Rewrite("scales", "scales folded into weights", fold_scales)
