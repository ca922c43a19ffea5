"""Symbolic shape inference: each value's shape, and each small shape tensor's contents, in terms of input lengths.

`onnx` infers most operators, one node at a time. The rules here cover those whose shape depends on a tensor's contents,
where `onnx` gives up, and the commonest ones, where it is slow. A length that cannot be inferred gets a unique name,
so two lengths that compare equal are equal at run time.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable

import numpy as np
import onnx
import onnx_ir as ir

from onnxpress.graph import dims
from onnxpress.graph.contents import Content, content_of
from onnxpress.graph.dims import Dim, Shape
from onnxpress.graph.dtypes import ONE_FLOAT_TYPE, fill_dtypes
from onnxpress.graph.edit import (
    ATTENTION,
    CACHED_ATTENTION,
    ELEMENTWISE,
    LAST_AXIS_NORMS,
    ROTARY,
    attribute,
    constant,
    integers,
    kind,
    operand,
    operands,
    opset,
    optional,
    subgraphs,
    transpose_order,
)

_MAX_CONTENT = 16
_TO_THE_END = 2**31 - 1


class Shapes:
    """The symbolic shapes of a main graph's values. It is a snapshot, so values added later have no shape."""

    def __init__(self, model: ir.Model) -> None:
        fill_dtypes(model)
        self._opset = opset(model)
        self._shapes: dict[ir.Value, Shape] = {}
        self._contents: dict[ir.Value, Content] = {}
        self._counter = itertools.count()
        self._least: dict[Dim, int] = {}  # by length: the least value at which the convolutions so far can run
        for value in model.graph.inputs:
            if value.shape is not None:
                self._shapes[value] = tuple(self._declared(dim, trust_names=True) for dim in value.shape)
        for node in model.graph:
            self._visit(node)

    def of(self, value: ir.Value | None) -> Shape | None:
        if value is not None and value.const_value is not None and value not in self._shapes:
            return tuple(value.const_value.shape.numpy())
        return self._shapes.get(value) if value is not None else None

    def rank(self, value: ir.Value | None) -> int | None:
        shape = self.of(value)
        return None if shape is None else len(shape)

    def content(self, value: ir.Value | None) -> Content | None:
        """The elements of a short integer or boolean tensor, in order."""
        array = constant(value, _MAX_CONTENT)
        if array is not None:
            return tuple(int(item) for item in array.reshape(-1)) if array.dtype.kind in "iub" else None
        return self._contents.get(value) if value is not None else None

    def _fresh(self) -> Dim:
        return dims.named(f"?{next(self._counter)}")

    def _is_nonnegative(self, dim: Dim) -> bool:
        if isinstance(dim, int):
            return dim >= 0
        base, offset, _ = dims.strided(dim)
        return (base in self._least or dims.is_length(base)) and self._least.get(base, 0) + offset >= 0

    def _declared(self, dim: int | ir.SymbolicDim, trust_names: bool) -> Dim:
        if isinstance(dim, int):
            return dim if dim >= 0 else self._fresh()
        return dims.named(dim.value) if trust_names and dim.value else self._fresh()

    def _visit(self, node: ir.Node) -> None:
        rule = _RULES.get(kind(node))
        inputs = [self.of(value) for value in operands(node)]
        results: list[Shape | None] = []
        if kind(node) in ELEMENTWISE:
            known = [shape for shape in inputs if shape is not None]
            results = [dims.broadcast(known)] if len(known) == len(inputs) else []
        elif rule is not None:
            results = [rule(self, node)]
        elif None not in inputs:
            results = self._by_onnx(node)
        for value, shape in itertools.zip_longest(node.outputs, results):
            if shape is None and value.shape is not None:
                shape = tuple(self._declared(dim, trust_names=False) for dim in value.shape)
            if shape is not None:
                self._shapes[value] = shape
        content = content_of(node, self.of, self.content, self._fresh, self._is_nonnegative)
        if content is not None and len(content) <= _MAX_CONTENT and self.of(node.outputs[0]) is not None:
            self._contents[node.outputs[0]] = content

    def _by_onnx(self, node: ir.Node) -> list[Shape | None]:
        values = operands(node)
        if node.domain or any(subgraphs(node)) or not all(isinstance(v.type, ir.TensorType) for v in values):
            return []
        known = {str(dim): dim for value in values for dim in self.of(value) or ()}
        types, data = {}, {}
        for value in values:
            shape = [dim if isinstance(dim, int) else str(dim) for dim in self.of(value) or ()]
            types[value.name or ""] = onnx.helper.make_tensor_type_proto(value.dtype or 0, shape)
            if (array := constant(value, 1024)) is not None and array.dtype.kind in "iuf":
                data[value.name or ""] = onnx.numpy_helper.from_array(np.asarray(array))
        try:
            schema = onnx.defs.get_schema(node.op_type, self._opset)
            found = onnx.shape_inference.infer_node_outputs(schema, ir.serde.serialize_node(node), types, data)
        except (onnx.defs.SchemaError, onnx.shape_inference.InferenceError, onnx.checker.ValidationError):
            return []  # the shapes stay unknown, and rewrites leave this node alone
        results: list[Shape | None] = []
        for value in node.outputs:
            tensor = found.get(value.name or "", onnx.TypeProto()).tensor_type
            lengths = (
                dim.dim_value if dim.HasField("dim_value") else known.get(dim.dim_param) or self._fresh()
                for dim in tensor.shape.dim
            )
            results.append(tuple(lengths) if tensor.HasField("shape") else None)
        return results

    def _lengths(self, value: ir.Value | None) -> Shape | None:
        """Return the lengths that a shape tensor holds, with fresh symbols if only their number is known."""
        content, shape = self.content(value), self.of(value)
        if content is None and shape is not None and len(shape) == 1 and isinstance(shape[0], int):
            return tuple(self._fresh() for _ in range(shape[0]))
        return content

    def _same(self, node: ir.Node) -> Shape | None:
        return self.of(node.inputs[0])

    def _reshape(self, node: ir.Node) -> Shape | None:
        source, target = self.of(node.inputs[0]), self._lengths(node.inputs[1])
        if target is None:
            return None
        if not attribute(node, "allowzero", 0):
            target = tuple(dim or (source[axis] if source else self._fresh()) for axis, dim in enumerate(target))
        rest = dims.product(dim for dim in target if dim != -1)
        left = dims.quotient(dims.product(source), rest) if source is not None else None
        return tuple((left or self._fresh()) if dim == -1 else dim for dim in target)

    def _expand(self, node: ir.Node) -> Shape | None:
        source, target = self.of(node.inputs[0]), self._lengths(node.inputs[1])
        return None if source is None or target is None else dims.broadcast([source, target])

    def _constant_of_shape(self, node: ir.Node) -> Shape | None:
        return self._lengths(node.inputs[0])

    def _tile(self, node: ir.Node) -> Shape | None:
        source, repeats = self.of(node.inputs[0]), self._lengths(node.inputs[1])
        return (
            None if source is None or repeats is None else tuple(map(dims.product, zip(source, repeats, strict=True)))
        )

    def _range(self, node: ir.Node) -> Shape:
        start, stop, step = (self.content(value) for value in node.inputs)
        if start and stop and step == (1,):
            length = dims.total(stop[0], dims.product([-1, start[0]]))
            if isinstance(length, int):
                return (max(length, 0),)
            return (length if length.factor > 0 else self._fresh(),)
        return (self._fresh(),)

    def _concat(self, node: ir.Node) -> Shape | None:
        shapes = [shape for value in operands(node) if (shape := self.of(value)) is not None]
        if len(shapes) < len(node.inputs):
            return None
        axis = attribute(node, "axis") % len(shapes[0])
        length: Dim = 0
        for shape in shapes:
            length = dims.total(length, shape[axis])
        return tuple(length if index == axis else dim for index, dim in enumerate(shapes[0]))

    def _slice(self, node: ir.Node) -> Shape | None:
        source = self.of(node.inputs[0])
        starts, stops = self._lengths(optional(node, 1)), self._lengths(optional(node, 2))
        if source is None or starts is None or stops is None:
            return None
        axes = list(range(len(starts))) if optional(node, 3) is None else integers(node, 3, "axes")
        steps = [1] * len(starts) if optional(node, 4) is None else integers(node, 4, "steps")
        if axes is None or steps is None:
            return tuple(self._fresh() for _ in source)
        result, measured = list(source), _is_only_measured(node.outputs[0])
        for axis, start, stop, step in zip(axes, starts, stops, steps, strict=True):
            result[axis] = self._sliced(source[axis], start, stop, step, measured)
        return tuple(result)

    def _sliced(self, length: Dim, start: Dim, stop: Dim, step: int, measured: bool) -> Dim:
        if isinstance(length, int) and isinstance(start, int) and isinstance(stop, int):
            return len(range(*slice(start, stop, step).indices(length)))
        to_the_end = stop == length or (isinstance(stop, int) and stop >= _TO_THE_END)
        if step != 1:
            is_flip = (start, step) == (-1, -1) and isinstance(stop, int) and stop <= -_TO_THE_END
            return length if is_flip else self._fresh()
        if to_the_end and start in (0, dims.product([-1, length])):
            return length
        has_one = dims.is_length(length) or self._is_nonnegative(dims.total(length, -1))
        if has_one and ((start == 1 and to_the_end) or (start, stop) == (0, -1)):
            return dims.total(length, -1)
        if (start, stop) == (0, 1) or (start == -1 and to_the_end):
            return 1
        # Assume a position table is at least as long as the input it is cut to, or the model fails anyway.
        if (
            start == 0
            and isinstance(length, int)
            and not isinstance(stop, int)
            and dims.is_length(stop)
            and not measured
        ):
            return stop
        return self._fresh()

    def _pad(self, node: ir.Node) -> Shape | None:
        source, pads = self.of(node.inputs[0]), integers(node, 1, "pads")
        if source is None or pads is None or optional(node, 3) is not None:
            return next(iter(self._by_onnx(node)), None) if None not in map(self.of, operands(node)) else None
        return tuple(dims.total(dim, pads[axis] + pads[len(source) + axis]) for axis, dim in enumerate(source))

    def _matmul(self, node: ir.Node) -> Shape | None:
        left, right = self.of(node.inputs[0]), self.of(node.inputs[1])
        if left is None or right is None or len(right) < 2 or len(left) < 2:
            return None
        return (*dims.broadcast([left[:-2], right[:-2]]), left[-2], right[-1])

    def _transpose(self, node: ir.Node) -> Shape | None:
        source = self.of(node.inputs[0])
        if source is None:
            return None
        return tuple(source[axis] for axis in transpose_order(node, len(source)))

    def _conv(self, node: ir.Node) -> Shape | None:
        """Infer a Conv's shape. Unlike `onnx`, give each symbolic length in terms of the input's."""
        source, kernel = self.of(node.inputs[0]), self.of(node.inputs[1])
        result = next(iter(self._by_onnx(node)), None) if source and kernel else None
        if source is None or kernel is None or result is None:
            return None
        count = len(source) - 2
        pads, lengths = attribute(node, "pads", [0] * 2 * count), list(result)
        strides, dilations = (attribute(node, name, [1] * count) for name in ("strides", "dilations"))
        for axis, (length, size) in enumerate(zip(source[2:], kernel[2:], strict=True)):
            if attribute(node, "auto_pad", "").startswith("SAME"):
                lengths[2 + axis] = length if strides[axis] == 1 else lengths[2 + axis]
            elif isinstance(size, int) and not isinstance(length, int):
                room = dims.total(length, pads[axis] + pads[count + axis] - dilations[axis] * (size - 1) - 1)
                assert not isinstance(room, int)
                base, offset, _ = dims.strided(room)  # a convolution fails unless its kernel fits once
                self._least[base] = max(self._least.get(base, -offset), -offset)
                lengths[2 + axis] = dims.total(dims.floor_quotient(room, strides[axis]), 1)
        return tuple(lengths)

    def _attention(self, node: ir.Node) -> Shape | None:
        query = self.of(operand(node, 0))
        return None if query is None else (*query[:-1], attribute(node, "heads") * attribute(node, "value_size"))


def _is_only_measured(value: ir.Value) -> bool:
    return all(kind(reader) in ("Shape", "Size") for reader in value.consumers())


_SAME_SHAPE = {*LAST_AXIS_NORMS, ROTARY, "RotaryEmbedding", "CumSum", "Trilu", "ScatterND", "CastLike"} | {
    name for name in ONE_FLOAT_TYPE if name.endswith(("Gelu", "SkipLayerNormalization"))
}
_RULES: dict[str, Callable[[Shapes, ir.Node], Shape | None]] = {
    **dict.fromkeys(_SAME_SHAPE, Shapes._same),
    "Reshape": Shapes._reshape,
    "Expand": Shapes._expand,
    "ConstantOfShape": Shapes._constant_of_shape,
    "Tile": Shapes._tile,
    "Range": Shapes._range,
    "Concat": Shapes._concat,
    "Slice": Shapes._slice,
    "Pad": Shapes._pad,
    "MatMul": Shapes._matmul,
    "Conv": Shapes._conv,
    "Transpose": Shapes._transpose,
    ATTENTION: Shapes._attention,
    CACHED_ATTENTION: Shapes._attention,
}
