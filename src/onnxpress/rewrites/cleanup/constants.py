"""Constant folding that neither reads large weights nor makes the file larger."""

from __future__ import annotations

import re

import numpy as np
import onnx_ir as ir

from onnxpress.graph.dtypes import fill_dtypes
from onnxpress.graph.edit import (
    Builder,
    attribute,
    constant,
    is_used,
    kind,
    operands,
    replace,
    sort_and_prune,
    stored_tensor,
    subgraphs,
    weight_of,
)
from onnxpress.graph.extract import extract
from onnxpress.graph.tensors import transposed
from onnxpress.rewrites.rewrite import Evaluate
from onnxpress.runtime.tensors import Array

_SMALL_BYTES = 1 << 16
_SHARED_BYTES = 1 << 11
_MAX_INPUT_BYTES = 1 << 25
_MAX_PICKED_CHANNELS = 4096
# These read a weight in another form; folding them would store a shared weight twice, or a quantized one as floats.
_FORMS_OF_A_WEIGHT = ("Transpose", "Identity", "Cast")
_NEVER = ("Random", "Bernoulli", "Multinomial", "Dropout", "DequantizeLinear", "QuantizeLinear", "Constant")


def fold_constants(model: ir.Model, evaluate: Evaluate) -> int:
    fill_dtypes(model)
    build = Builder(model)
    count = sum(_fold_lazily(build, node) for node in list(model.graph))
    sort_and_prune(model)
    known: set[ir.Value] = set()
    nodes = []
    for node in model.graph:
        if _can_run(node) and all(value in known or _is_readable(value, node) for value in operands(node)):
            nodes.append(node)
            known.update(node.outputs)
    outputs = [value for node in nodes for value in node.outputs if is_used(value)]
    results = dict(zip(outputs, evaluate(extract(model, outputs), {}), strict=True)) if outputs else {}
    for node in nodes:
        count += _fold(build, node, {value: results[value] for value in node.outputs if value in results})
    sort_and_prune(model)
    return count


def _can_run(node: ir.Node) -> bool:
    plain = all(
        isinstance(value.type, ir.TensorType) and value.type.dtype.numpy().kind in "fiub"
        for value in (*operands(node), *node.outputs)
    )
    allowed = kind(node) == "ConstantOfShape" or not node.op_type.startswith(_NEVER)
    return plain and allowed and not node.domain and not any(subgraphs(node))


def _is_readable(value: ir.Value, reader: ir.Node) -> bool:
    tensor = stored_tensor(value)
    limit = _SHARED_BYTES if kind(reader) in _FORMS_OF_A_WEIGHT and len(value.uses()) > 1 else _MAX_INPUT_BYTES
    if tensor is not None and kind(reader) == "Cast" and tensor.nbytes > _SMALL_BYTES:
        return False
    return tensor is not None and tensor.nbytes <= limit


def _fold(build: Builder, node: ir.Node, results: dict[ir.Value, Array]) -> bool:
    sources = [tensor for value in operands(node) if (tensor := stored_tensor(value)) is not None]
    # A small result is folded even if an intermediate result was too large to fold.
    freed = sum(tensor.nbytes for tensor in sources) if len(sources) == len(operands(node)) else 0
    grows = sum(array.nbytes for array in results.values()) > max(_SMALL_BYTES, freed)
    if grows or any(value.is_graph_output() for value in results):
        return False
    # Name the result after its largest constant input, so that users can still find the weight.
    largest = max(operands(node), key=lambda value: getattr(stored_tensor(value), "size", 0))
    name = re.sub(r"(_\d+)+$", "", largest.name or "")
    for value, array in results.items():
        replace(value, build.weight(name, array) if array.size > 16 else build.constant(array))
    return True


def _fold_lazily(build: Builder, node: ir.Node) -> bool:
    source = node.inputs[0] if node.inputs else None
    tensor = stored_tensor(source)
    if source is None or tensor is None or len(tensor.shape) != 2 or not tensor.dtype.is_floating_point():
        return False
    if _swaps_axes(node):
        if all(_swaps_axes(reader) for reader in source.consumers()) and not source.is_graph_output():
            flipped = transposed(weight_of(source))
            source.const_value, source.shape = flipped, flipped.shape
            for reader in source.consumers():
                replace(reader.outputs[0], source)
                reader.replace_input_with(0, None)
            return True
    elif kind(node) == "Gather" and tensor.nbytes > _MAX_INPUT_BYTES:
        indices, axis = constant(node.inputs[1], _MAX_PICKED_CHANNELS), attribute(node, "axis", 0) % 2
        if indices is not None and indices.ndim == 1 and indices.size:
            matrix = transposed(weight_of(source)) if axis else weight_of(source)
            rows = np.concatenate([matrix.read(slice(index, index + 1)) for index in indices % matrix.height])
            replace(node.outputs[0], build.weight(source.name or "", np.ascontiguousarray(rows.T) if axis else rows))
            return True
    return False


def _swaps_axes(node: ir.Node) -> bool:
    return kind(node) == "Transpose" and tuple(attribute(node, "perm", (1, 0))) == (1, 0)
