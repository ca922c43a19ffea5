"""Bring a model into the standard form that later stages expect, and make it ready to write."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import InlinePass, NameFixPass

from onnxpress.errors import OnnxpressError, first_line
from onnxpress.graph.dtypes import find_schema
from onnxpress.graph.edit import (
    FLOATS,
    RESHAPES,
    Builder,
    attribute,
    integers,
    kind,
    opset,
    optional,
    replace,
    sole_reader,
    sort_and_prune,
    stored_tensor,
)
from onnxpress.graph.layout import is_large
from onnxpress.graph.reading import MAX_NODES
from onnxpress.graph.stored import FileTensor
from onnxpress.graph.tensors import Reshaped, chunked
from onnxpress.graph.wire import MAX_SUBGRAPH_DEPTH

# The oldest IR version that can hold each opset, newest first.
_IR_VERSIONS = ((28, 14), (25, 13), (24, 12), (23, 11), (21, 10), (19, 9), (15, 8), (1, 7))
_PLAIN_OPSET = 13
_CONSTANT_TYPES = {"value_int": np.int64, "value_ints": np.int64, "value_float": np.float32, "value_floats": np.float32}


def normalize(model: ir.Model) -> None:
    """Inline the functions, and make every constant a uniquely named initializer of the main graph.

    A Reshape that is a large weight's only reader is folded into the weight.
    """
    if "ai.onnx" in model.opset_imports:
        model.opset_imports[""] = model.opset_imports.pop("ai.onnx")
    model.opset_imports.setdefault("", _PLAIN_OPSET)  # a model may use other domains only
    try:
        if model.functions:
            _refuse_runaway_functions(model)
            InlinePass()(model)
        NameFixPass()(model)
        sort_and_prune(model)
    except (RuntimeError, ir.passes.InvariantError, ValueError) as error:
        raise OnnxpressError(f"The graph is not valid ONNX ({first_line(error)}). Export it again.") from error
    _refuse_loose_ends(model)
    for node in model.graph.all_nodes():
        if fault := _fault(node, opset(model)):
            raise OnnxpressError(
                f"The graph is not valid ONNX: the {node.op_type} node {node.name!r} {fault}. Export it again."
            )
    # Old exporters also list every weight as an input. A small one may be a real default value, so it stays.
    for value in list(model.graph.inputs):
        if value.const_value is not None and (model.ir_version < 4 or is_large(value.const_value)):
            model.graph.inputs.remove(value)
    _gather_constants(model)
    fold_reshapes(model)
    sort_and_prune(model)
    NameFixPass()(model)  # a constant from one branch may bear the name of a value in another


def strip_traces(model: ir.Model) -> None:
    """Remove the stack traces that exporters leave on nodes. They hold the user's paths, and bloat small graphs."""
    model.doc_string = None
    for graph in model.graphs():
        values = [*graph.inputs, *graph.initializers.values(), *(value for node in graph for value in node.outputs)]
        tensors = [value.const_value for value in values if value.const_value is not None]
        parts: list[Any] = [graph, *graph, *values, *tensors]
        for part in parts:
            part.metadata_props.clear()
            if part.doc_string:
                part.doc_string = None


def finish(model: ir.Model) -> None:
    """Make `model` ready to write: in order, with unique names, and with the versions and domains that it uses."""
    sort_and_prune(model)
    NameFixPass()(model)
    used = {"", *(node.domain for node in model.graph.all_nodes())}
    for domain in set(model.opset_imports) - used:
        del model.opset_imports[domain]
    needed = next(version for first, version in _IR_VERSIONS if opset(model) >= first)
    # A newer IR version than the opset needs only shuts out older runtimes.
    model.ir_version = max(needed, min(model.ir_version, 10))


def _gather_constants(model: ir.Model) -> None:
    build = Builder(model)
    for graph in list(model.graph.subgraphs()):
        for name, value in list(graph.initializers.items()):
            if not value.is_graph_input() and value.const_value is not None:
                del graph.initializers[name]
                _move_to_main(build, value, value.const_value)
    for node in list(model.graph.all_nodes()):
        if kind(node) != "Constant" or node.outputs[0].is_graph_output():
            continue
        output, name = node.outputs[0], next(iter(node.attributes), "")
        if name == "value" or name in _CONSTANT_TYPES:
            content = attribute(node, name)
            tensor = content if name == "value" else ir.Tensor(np.array(content, _CONSTANT_TYPES[name]))
            _move_to_main(build, output, tensor)
    # Two names for the same bytes on disk are one tied weight.
    first: dict[object, ir.Value] = {}
    for value in list(model.graph.initializers.values()):
        tensor = value.const_value
        if isinstance(tensor, FileTensor) and not value.is_graph_output():
            original = first.setdefault((tensor.path, tensor.offset, tensor.dtype, tensor.dims), value)
            if original is not value:
                replace(value, original)


def _move_to_main(build: Builder, value: ir.Value, tensor: ir.TensorProtocol) -> None:
    """Replace `value` with an initializer of the main graph, keeping its name if that is free."""
    weight = build.weight("const" if value.is_graph_output() else value.name or "const", tensor)
    keeps_name = not value.is_graph_output() and value.name and value.name not in build.model.graph.initializers
    replace(value, weight)
    if keeps_name:
        weight.name, value.name = value.name, build.name("unused")


def _fault(node: ir.Node, version: int) -> str | None:
    """Describe how the node violates its operator's schema, if it does. Only what later stages rely on is checked."""
    schema = find_schema(kind(node), version)
    if schema is None:
        return None
    single = onnx.defs.OpSchema.FormalParameterOption.Single
    for index, item in enumerate(schema.inputs):
        if item.option == single and optional(node, index) is None:
            return f"lacks its input {item.name}"
    if len(node.outputs) < schema.min_output:
        return "lacks an output"
    for name, expected in schema.attributes.items():
        found = node.attributes.get(name)
        wanted: Any = expected.type  # its stubs lack the conversion to int
        if expected.required if found is None else found.value is None or found.type != int(wanted):
            return f"lacks a proper attribute {name}"
    if kind(node) == "Cast" and version >= 6 and attribute(node, "to") not in tuple(ir.DataType):
        return "names an unknown type"
    return None


def _refuse_loose_ends(model: ir.Model) -> None:
    read = [value for node in model.graph.all_nodes() for value in node.inputs if value is not None]
    for value in (*read, *model.graph.outputs):
        if value.producer() is None and not value.is_graph_input() and not value.is_initializer():
            raise OnnxpressError(f"The graph is not valid ONNX: nothing produces {value.name!r}. Export it again.")


def _refuse_runaway_functions(model: ir.Model) -> None:
    """Raise if inlining would not end or would make too many nodes, as a few functions that call each other can."""
    sizes: dict[ir.OperatorIdentifier, int] = {}

    def size(graph: ir.Graph, depth: int) -> int:
        if depth > MAX_SUBGRAPH_DEPTH:
            raise OnnxpressError(
                f"The model is past a limit: its functions nest more than {MAX_SUBGRAPH_DEPTH} deep, or call "
                "themselves. Export it without functions."
            )
        calls = [node.op_identifier() for node in graph.all_nodes()]
        for call in calls:
            if call in model.functions and call not in sizes:
                sizes[call] = size(model.functions[call].graph, depth + 1)
        return sum(sizes.get(call, 1) for call in calls)

    if size(model.graph, 0) > MAX_NODES:
        raise OnnxpressError(
            f"The model is past a limit: its functions expand to more than {MAX_NODES:,} nodes. Split or simplify it."
        )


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
            if isinstance(tensor, FileTensor):  # unlike a view, it can read columns without their whole rows
                value.const_value = FileTensor(tensor.path, tensor.offset, tensor.dtype, shape)
            else:
                value.const_value = Reshaped(chunked(tensor), shape)
            value.shape = ir.Shape(shape)
            replace(node.outputs[0], value)
            node.graph.remove(node, safe=True)


def _result_shape(node: ir.Node, dims: tuple[int, ...]) -> tuple[int, ...] | None:
    """Return the node's output shape, or None if it is dynamic or invalid. The runtime reports an invalid one."""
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
