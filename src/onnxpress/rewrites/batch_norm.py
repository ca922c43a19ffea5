"""Fold into a convolution the zero padding before it, and the batch norm or per-channel arithmetic after it."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxpress.graph.edit import (
    Builder,
    attribute,
    constant,
    integers,
    is_used,
    kind,
    made_by,
    operand,
    optional,
    other_operand,
    replace,
    scalar,
    sole_reader,
)
from onnxpress.graph.layers import Convolution, convolution_at
from onnxpress.rewrites.rewrite import Context, Outcome, Rewrite
from onnxpress.runtime.tensors import Array


def fold_into_convolutions(model: ir.Model, context: Context) -> Outcome:
    build, count = Builder(model), 0
    for node in list(model.graph):
        count += kind(node) == "Conv" and _fold_padding(node)
        while (convolution := convolution_at(node)) and _fold_reader(build, convolution):
            count += 1
    return Outcome(count)


def _fold_reader(build: Builder, convolution: Convolution) -> bool:
    """Fold the convolution's only reader into it: (conv(x, W) + b) * s + t == conv(x, W * s) + (b * s + t)."""
    reader = sole_reader(convolution.output)
    if reader is None or reader.graph is not convolution.node.graph:
        return False
    line = (
        _batch_norm(reader, convolution) if kind(reader) == "BatchNormalization" else _arithmetic(reader, convolution)
    )
    if line is None or not np.isfinite(line).all():
        return False
    convolution.scale_outputs(build, *line)
    replace(reader.outputs[0], convolution.output)
    reader.resize_inputs(0)
    return True


def _batch_norm(node: ir.Node, convolution: Convolution) -> tuple[Array, Array] | None:
    vectors = [array for value in node.inputs[1:] if (array := constant(value)) is not None]
    trains = attribute(node, "training_mode", 0) or any(map(is_used, node.outputs[1:]))
    if trains or [array.shape for array in vectors] != [(convolution.channels,)] * 4:
        return None
    gain, shift, mean, variance = (array.astype(np.float64) for array in vectors)
    with np.errstate(all="ignore"):
        factors = gain / np.sqrt(variance + attribute(node, "epsilon", 1e-5))
        return factors, shift - mean * factors


def _arithmetic(node: ir.Node, convolution: Convolution) -> tuple[Array, Array] | None:
    commutes = kind(node) in ("Mul", "Add")
    if not commutes and not (kind(node) in ("Div", "Sub") and node.inputs[0] is convolution.output):
        return None
    array, rank = constant(other_operand(node, convolution.output)), len(convolution.kernel.dims)
    if array is None or array.ndim > rank:
        return None
    shape = (1,) * (rank - array.ndim) + array.shape
    if array.size != shape[1] or array.size not in (1, convolution.channels):
        return None
    numbers = np.broadcast_to(array.reshape(-1).astype(np.float64), convolution.channels)
    if kind(node) in ("Add", "Sub"):
        return np.ones_like(numbers), numbers if commutes else -numbers
    with np.errstate(all="ignore"):
        return numbers if commutes else 1 / numbers, np.zeros_like(numbers)


def _fold_padding(node: ir.Node) -> bool:
    pad = made_by(node.inputs[0], "Pad")
    if pad is None or attribute(pad, "mode", "constant") != "constant" or optional(pad, 3) is not None:
        return False
    fill = attribute(pad, "value", 0) if optional(pad, 2) is None else scalar(pad.inputs[2])
    amounts = integers(pad, 1, "pads")
    if fill != 0 or not amounts or min(amounts) < 0 or attribute(node, "auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        return False
    sides = np.reshape(amounts, (2, -1))
    if sides[:, :2].any():  # along the batch or the channels
        return False
    pads = sides[:, 2:].reshape(-1) + attribute(node, "pads", 0)
    node.attributes.pop("auto_pad", None)
    node.attributes["pads"] = ir.AttrInt64s("pads", pads.tolist())
    node.replace_input_with(0, operand(pad, 0))
    return True


REWRITE = Rewrite("batch_norm", "batch norm folded into convolutions", fold_into_convolutions)
