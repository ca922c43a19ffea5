"""Helpers that inspect and edit a graph, and the names of operator families and of onnxpress's own operators."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxpress.graph.tensors import Chunked, chunked
from onnxpress.runtime.tensors import Array

MICROSOFT = "com.microsoft"
FLOATS = (ir.DataType.FLOAT, ir.DataType.FLOAT16, ir.DataType.BFLOAT16, ir.DataType.DOUBLE)

# Python numbers and lists stand for int64 or float32 constants.
Literal = Array | np.generic | int | float | Sequence[int]
Operand = ir.Value | Literal | None

ATTENTION = "onnxpress.Attention"  # see rewrites/attention_node.py
CACHED_ATTENTION = "onnxpress.CachedAttention"
ROTARY = "onnxpress.Rotary"  # inputs: x [batch, length, heads * size]; cos, sin [batch or 1, length, size / 2]
GELU = "onnxpress.Gelu"  # attribute `tanh`: 1 for the tanh form
RMS_NORM = "onnxpress.RMSNorm"  # inputs: x, gain; attribute `epsilon`

# Elementwise operators: each output element depends only on the same position of the broadcast inputs.
ELEMENTWISE = frozenset(
    {"Add", "Sub", "Mul", "Div", "Pow", "Sum", "Min", "Max", "Mod", "Where", "Clip", "PRelu", "Cast", "Identity"}
    | {"Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual", "And", "Or", "Xor", "Not", "IsNaN", "IsInf"}
    | {"Abs", "Neg", "Sign", "Sqrt", "Reciprocal", "Exp", "Log", "Sin", "Cos", "Erf", "Floor", "Ceil", "Round"}
    | {"Relu", "LeakyRelu", "Elu", "Selu", "Tanh", "Sigmoid", "HardSigmoid", "HardSwish", "Softplus", "Mish"}
    | {"Gelu", GELU, *(f"{MICROSOFT}.{name}" for name in ("Gelu", "BiasGelu", "FastGelu", "QuickGelu"))}
)
# Operators that normalize over the axes from `axis` (-1 by default) onwards, and keep the shape.
LAST_AXIS_NORMS = frozenset(
    {"LayerNormalization", "RMSNormalization", "SimplifiedLayerNormalization", RMS_NORM}
    | {"Softmax", "LogSoftmax", "LpNormalization"}
)
REDUCTIONS = frozenset(
    {"ReduceSum", "ReduceMean", "ReduceMax", "ReduceMin", "ReduceProd", "ReduceL1", "ReduceL2", "ReduceSumSquare"}
)
# Operators that change only the shape, and keep the elements in order.
RESHAPES = frozenset({"Reshape", "Squeeze", "Unsqueeze", "Flatten"})


def kind(node: ir.Node | None) -> str:
    """The operator's name, with its domain in front unless that is the standard one."""
    if node is None:
        return ""
    return node.op_type if node.domain in ("", "ai.onnx") else f"{node.domain}.{node.op_type}"


def made_by(value: ir.Value | None, *kinds: str) -> ir.Node | None:
    node = value.producer() if value is not None else None
    return node if kind(node) in kinds else None


def operand(node: ir.Node, index: int) -> ir.Value:
    """Return the node's input `index`, which must be present."""
    value = node.inputs[index]
    assert value is not None, f"{node.op_type} has no input {index}"
    return value


def optional(node: ir.Node, index: int) -> ir.Value | None:
    return node.inputs[index] if index < len(node.inputs) else None


def operands(node: ir.Node) -> list[ir.Value]:
    return [value for value in node.inputs if value is not None]


def other_operand(node: ir.Node, value: ir.Value) -> ir.Value:
    return operand(node, 1 if node.inputs[0] is value else 0)


def attribute(node: ir.Node, name: str, default: Any = None) -> Any:
    found = node.attributes.get(name)
    return default if found is None else found.value


def subgraphs(node: ir.Node) -> Iterator[ir.Graph]:
    for found in node.attributes.values():
        if found.type == ir.AttributeType.GRAPH:
            yield found.value
        elif found.type == ir.AttributeType.GRAPHS:
            yield from found.value


def sole_reader(value: ir.Value, *kinds: str) -> ir.Node | None:
    """Return the only node that reads `value`, or None. If `kinds` are given, the node must be one of them."""
    readers = value.consumers()
    if len(readers) != 1 or value.is_graph_output() or (kinds and kind(readers[0]) not in kinds):
        return None
    return readers[0]


def is_used(value: ir.Value) -> bool:
    return bool(value.uses()) or value.is_graph_output()


def has_one_use(value: ir.Value) -> bool:
    """Whether `value` is used once. This is stricter than `sole_reader`, since one node may read a value twice."""
    return len(value.uses()) == 1 and not value.is_graph_output()


def stored_tensor(value: ir.Value | None) -> ir.TensorProtocol | None:
    """Return a constant's tensor without reading it, or None. An overridable initializer is not a constant."""
    return None if value is None or value.is_graph_input() else value.const_value


def weight_of(value: ir.Value) -> Chunked:
    tensor = stored_tensor(value)
    assert tensor is not None, f"{value.name} is not a constant"
    return chunked(tensor)


def constant(value: ir.Value | None, max_size: int = 1 << 20) -> Array | None:
    """Return `value` as an array if it is a constant of at most `max_size` elements, else None."""
    tensor = stored_tensor(value)
    return None if tensor is None or tensor.size > max_size else tensor.numpy()


def scalar(value: ir.Value | None) -> float | None:
    array = constant(value, max_size=1)
    return None if array is None or array.size != 1 or array.dtype.kind in "SOU" else float(array.reshape(()))


def integers(node: ir.Node, index: int, name: str) -> list[int] | None:
    """Return the integers that older opsets give as the attribute `name` and newer ones as input `index`."""
    if name in node.attributes:
        return list(attribute(node, name))
    array = constant(optional(node, index))
    return None if array is None else [int(item) for item in array.reshape(-1)]


def plain_slice(node: ir.Node | None) -> tuple[int, slice] | None:
    """Return the axis and range of a Slice node with constant bounds, one axis and step 1, else None."""
    if node is None or kind(node) != "Slice" or (optional(node, 4) is not None and integers(node, 4, "steps") != [1]):
        return None
    starts, stops, axes = (integers(node, index, name) for index, name in enumerate(("starts", "ends", "axes"), 1))
    return (axes[0], slice(starts[0], stops[0])) if starts and stops and axes and len(axes) == 1 else None


def transpose_order(node: ir.Node, rank: int) -> list[int]:
    """Return a Transpose node's `perm`, which by default reverses the axes."""
    return list(attribute(node, "perm", reversed(range(rank))))


def opset(model: ir.Model) -> int:
    return model.opset_imports.get("", model.opset_imports.get("ai.onnx", 1))


def replace(old: ir.Value, new: ir.Value) -> None:
    """Make everything that reads `old` read `new`. A graph's output keeps its name, type and shape."""
    for node, index in old.uses():
        node.replace_input_with(index, new)
    graph = old.graph
    if graph is None or not old.is_graph_output():
        return
    if new.producer() is None or new.is_graph_output() or new.graph is not graph:
        copy = ir.node("Identity", [new])
        graph.append(copy)
        new = copy.outputs[0]
    for index, output in enumerate(graph.outputs):
        if output is old:
            graph.outputs[index] = new
    name, old.name = old.name, f"{old.name}.inner"
    new.name, new.type, new.shape, new.doc_string = name, old.type, old.shape, old.doc_string


def insert_after(old: ir.Value, new: ir.Value) -> None:
    """Put the node that computes `new` between `old` and its readers. `old` becomes that node's first input."""
    node = new.producer()
    assert node is not None
    replace(old, new)
    node.replace_input_with(0, old)


def sort_and_prune(model: ir.Model) -> None:
    """Sort the nodes topologically, and drop the nodes and initializers that no output needs."""
    model.graph.sort()
    _drop_unused(model.graph)


def _drop_unused(graph: ir.Graph) -> None:
    for node in reversed(graph):
        if any(map(is_used, node.outputs)):
            for inner in subgraphs(node):
                _drop_unused(inner)
            continue
        for inner in subgraphs(node):
            for nested in inner.all_nodes():
                nested.resize_inputs(0)
        graph.remove(node, safe=True)
    for name, value in list(graph.initializers.items()):
        if not is_used(value) and not value.is_graph_input():
            del graph.initializers[name]


class Builder:
    """Appends nodes to one graph of a model. Call `sort_and_prune` afterwards to restore topological order."""

    def __init__(self, model: ir.Model) -> None:
        self.model = model
        self.graph = model.graph
        self.opset = opset(model)
        self._constants: dict[tuple[str, tuple[int, ...], bytes], ir.Value] = {}
        self._taken = {name for inner in model.graphs() for name in inner.initializers}
        self._taken |= {value.name or "" for inner in model.graphs() for value in inner.inputs}
        self._taken |= {value.name or "" for node in model.graph.all_nodes() for value in node.outputs}
        self._counts: dict[str, int] = {}

    def within(self, graph: ir.Graph | None) -> Builder:
        """A builder for another graph of the same model, which shares this one's names and constants."""
        inner = object.__new__(Builder)
        inner.__dict__.update(self.__dict__, graph=graph)
        return inner

    def name(self, stem: str) -> str:
        name = stem
        while name in self._taken:
            self._counts[stem] = self._counts.get(stem, 0) + 1
            name = f"{stem}_{self._counts[stem]}"
        self._taken.add(name)
        return name

    def weight(self, name: str, tensor: ir.TensorProtocol | Array) -> ir.Value:
        if isinstance(tensor, np.ndarray):
            tensor = ir.Tensor(tensor)
        shape = ir.Shape(tensor.shape.numpy())
        value = ir.Value(name=self.name(name), type=ir.TensorType(tensor.dtype), shape=shape, const_value=tensor)
        self.model.graph.register_initializer(value)
        return value

    def constant(self, item: Literal) -> ir.Value:
        if isinstance(item, np.ndarray | np.generic):
            array = np.asarray(item)
        else:
            array = np.asarray(item, np.float32 if isinstance(item, float) else np.int64)
        key = (str(array.dtype), array.shape, array.tobytes())
        if key not in self._constants:
            self._constants[key] = self.weight("const", array)
        return self._constants[key]

    def node(self, operator: str, *inputs: Operand, outputs: int = 1, **attributes: Any) -> Sequence[ir.Value]:
        domain, _, op_type = operator.rpartition(".")
        if domain:
            self.model.opset_imports.setdefault(domain, 1)
        values = [item if item is None or isinstance(item, ir.Value) else self.constant(item) for item in inputs]
        while values and values[-1] is None:
            values.pop()
        results = [ir.Value(name=self.name(op_type.lower())) for _ in range(outputs)]
        self.graph.append(ir.node(op_type, values, attributes, domain=domain, outputs=results, name=results[0].name))
        return results

    def op(self, operator: str, *inputs: Operand, **attributes: Any) -> ir.Value:
        return self.node(operator, *inputs, outputs=1, **attributes)[0]

    def cast(self, value: ir.Value, dtype: ir.DataType) -> ir.Value:
        result = self.op("Cast", value, to=int(dtype))
        result.dtype = dtype
        return result

    def reduce(self, operator: str, value: ir.Value, axis: int, keep: bool = True) -> ir.Value:
        if self.opset >= (13 if operator == "ReduceSum" else 18):
            return self.op(operator, value, [axis], keepdims=int(keep))
        return self.op(operator, value, axes=[axis], keepdims=int(keep))

    def size(self, value: ir.Value, axis: int) -> ir.Value:
        """The length of one axis, as a scalar."""
        return self.op("Gather", self.op("Shape", value), axis)

    def sizes(self, value: ir.Value, *axes: int) -> ir.Value:
        """The lengths of `axes`, as a vector."""
        return self.op("Gather", self.op("Shape", value), axes)
