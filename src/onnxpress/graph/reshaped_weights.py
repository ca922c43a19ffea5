"""Store a weight in the shape that it is used in, so that later steps see a plain matrix or kernel."""

from __future__ import annotations

import math

import numpy as np
import onnx_ir as ir

from onnxpress.graph.edit import FLOATS, attribute, integers, kind, optional, replace, sole_reader, stored_tensor
from onnxpress.graph.layout import is_large
from onnxpress.graph.operators import RESHAPES
from onnxpress.graph.stored import FileTensor
from onnxpress.graph.tensors import Reshaped, chunked


def fold_reshapes(model: ir.Model) -> None:
    """Drop each Reshape, or the like, that is a large weight's only reader. No values are read."""
    for value in list(model.graph.initializers.values()):
        while (tensor := stored_tensor(value)) is not None and tensor.dtype in FLOATS and is_large(tensor):
            node = sole_reader(value, *RESHAPES)
            if node is None or node.graph is None or node.inputs[0] is not value or node.outputs[0].is_graph_output():
                break
            shape = _result_shape(node, tuple(tensor.shape.numpy()))
            if shape is None:
                break
            if isinstance(tensor, FileTensor):  # which can read a few columns without the rest of their rows
                value.const_value = FileTensor(tensor.path, tensor.offset, tensor.dtype, shape)
            else:
                value.const_value = Reshaped(chunked(tensor), shape)
            value.shape = ir.Shape(shape)
            replace(node.outputs[0], value)
            node.graph.remove(node, safe=True)


def _result_shape(node: ir.Node, dims: tuple[int, ...]) -> tuple[int, ...] | None:
    """None if the shape is known only at run time, or does not fit, which is for the runtime to report."""
    if kind(node) == "Flatten":
        axis = attribute(node, "axis", 1)
        return math.prod(dims[:axis]), math.prod(dims[axis:])
    numbers = integers(node, 1, "shape" if kind(node) == "Reshape" else "axes")
    blank = np.broadcast_to(False, dims)  # it has the shape, and takes no memory
    if numbers is None:
        return blank.squeeze().shape if kind(node) == "Squeeze" and optional(node, 1) is None else None
    try:
        if kind(node) == "Reshape":
            return blank.reshape([size or dims[axis] for axis, size in enumerate(numbers)]).shape
        return (np.squeeze(blank, tuple(numbers)) if kind(node) == "Squeeze" else np.expand_dims(blank, numbers)).shape
    except (ValueError, IndexError):
        return None
