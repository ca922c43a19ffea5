"""Compute shape arithmetic once, from the shapes of the graph's inputs.

Exporters read lengths off activations in every layer. That costs time, and it ties those activations to their full
shapes, which would stop padding removal and row pruning.
"""

from __future__ import annotations

import functools

import numpy as np
import onnx_ir as ir

from onnxpress.graph import dims
from onnxpress.graph.dims import Dim
from onnxpress.graph.edit import Builder, attribute, constant, kind, operand, replace, sort_and_prune, stored_tensor
from onnxpress.graph.shapes import Shapes

_SETTLED = "onnxpress.settled"


def settle_lengths(model: ir.Model) -> int:
    shapes, build = Shapes(model), Builder(model)
    nodes = list(model.graph)
    count = sum(_constant_target(build, shapes, node) for node in nodes)
    lengths = _InputLengths(build, shapes)
    for node in nodes:
        value = node.outputs[0]
        content, shape = shapes.content(value), shapes.of(value)
        if content is None or shape is None or value.dtype is None or value.is_graph_output():
            continue
        if all(isinstance(item, int) for item in (*content, *shape)):
            replace(value, build.constant(np.array(content, value.dtype.numpy()).reshape(np.array(shape, int))))
        elif _SETTLED in node.meta or value.dtype != ir.DataType.INT64 or len(shape) > 1:
            continue
        elif all(map(lengths.knows, content)):
            replace(value, lengths.vector(content) if shape else lengths.scalar(content[0]))
        else:
            continue
        count += 1
    sort_and_prune(model)
    return count


def _constant_target(build: Builder, shapes: Shapes, node: ir.Node) -> bool:
    if kind(node) not in ("Reshape", "Expand"):
        return False
    source, result = shapes.of(node.inputs[0]), shapes.of(node.outputs[0])
    if source is None or result is None:
        return False
    if kind(node) == "Reshape":
        if stored_tensor(node.inputs[1]) is not None and not attribute(node, "allowzero", 0):
            return False
        target = dims.reshape_target(source, result)
        if target is not None:
            node.attributes.pop("allowzero", None)
    else:  # Expand keeps a length wherever its target has a 1
        aligned = (1,) * (len(result) - len(source)) + source
        wanted = [1 if old == new else new for old, new in zip(aligned, result, strict=True)]
        target = [dim for dim in wanted if isinstance(dim, int)]
        if len(target) < len(wanted) or np.array_equal(np.asarray(constant(operand(node, 1))), target):
            target = None
    if target is not None:
        node.replace_input_with(1, build.constant(target))
    return target is not None


class _InputLengths:
    def __init__(self, build: Builder, shapes: Shapes) -> None:
        self._build = build
        self._places: dict[Dim, tuple[ir.Value, int]] = {}
        for value in build.model.graph.inputs:
            for axis, dim in enumerate(shapes.of(value) or ()):
                self._places.setdefault(dim, (value, axis))
        self._op = functools.cache(self._settled_op)

    def knows(self, dim: Dim) -> bool:
        return isinstance(dim, int) or all(dims.named(name) in self._places for name in dim.names)

    def scalar(self, dim: Dim) -> ir.Value:
        return self._op("Squeeze", self._element(dim))

    def vector(self, content: tuple[Dim, ...]) -> ir.Value:
        parts = [self._element(dim) for dim in content]
        return parts[0] if len(parts) == 1 else self._op("Concat", *parts, axis=0)

    def _element(self, dim: Dim) -> ir.Value:
        if isinstance(dim, int):
            return self._build.constant([dim])
        factors = [] if dim.factor == 1 else [self._build.constant([dim.factor])]
        for name in dim.names:
            value, axis = self._places[dims.named(name)]
            factors.append(self._op("Gather", self._op("Shape", value), self._build.constant([axis])))
        return functools.reduce(functools.partial(self._op, "Mul"), factors)

    def _settled_op(self, operator: str, *inputs: ir.Value, **attributes: int) -> ir.Value:
        value = self._build.op(operator, *inputs, **attributes)
        node = value.producer()
        assert node is not None
        node.meta[_SETTLED] = True
        return value
