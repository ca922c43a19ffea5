"""Move a model to a newer opset without reading its weights."""

from __future__ import annotations

from collections.abc import Sequence

import onnx
import onnx.version_converter
import onnx_ir as ir

from onnxpress.errors import OnnxpressError, first_line
from onnxpress.graph.dtypes import find_schema
from onnxpress.graph.edit import opset
from onnxpress.graph.layout import Outline, outline
from onnxpress.graph.map_types import from_proto
from onnxpress.graph.normalize import normalize

_ASIDE = "onnxpress.aside"


def with_opset(model: ir.Model, needed: int, purpose: str) -> ir.Model:
    """Return `model` if its opset is at least `needed`, else a converted copy that shares its weights."""
    if opset(model) >= needed:
        return model
    light = _outline_for_converter(model)
    light.proto.ir_version = max(light.proto.ir_version, 4)
    light.proto.graph.input.extend(
        onnx.helper.make_tensor_value_info(head.name, head.data_type, head.dims) for head, _ in light.large
    )
    _hide_outputs(light.proto.graph)
    try:
        converted = from_proto(onnx.version_converter.convert_version(light.proto, needed))
    except (RuntimeError, onnx.version_converter.ConvertError, onnx.shape_inference.InferenceError) as error:
        raise OnnxpressError(
            f"{purpose} needs opset {needed}, and this model's opset {opset(model)} cannot be converted "
            f"({first_line(error)}). Export it again with opset {needed} or later."
        ) from error
    for node in converted.graph.all_nodes():
        if node.domain == _ASIDE:
            node.domain = ""
    converted.opset_imports.pop(_ASIDE, None)
    weights = {head.name: tensor for head, tensor in light.large}
    for value in list(converted.graph.inputs):
        if value.name in weights:
            converted.graph.inputs.remove(value)
            value.const_value = weights[value.name]
            converted.graph.register_initializer(value)
    _restore_outputs(converted.graph, model.graph.outputs)
    converted.metadata_props.update(model.metadata_props)
    converted.graph.metadata_props.update(model.graph.metadata_props)
    normalize(converted)
    return converted


def _hide_outputs(graph: onnx.GraphProto) -> None:
    """Replace each output with its Size, a scalar, because the converter rejects an output of unknown rank."""
    for output in graph.output:
        if output.type.HasField("tensor_type"):
            size = f"{_ASIDE}.size.{len(graph.node)}"
            graph.node.append(onnx.helper.make_node("Size", [output.name], [size]))
            output.CopyFrom(onnx.helper.make_tensor_value_info(size, onnx.TensorProto.INT64, []))


def _restore_outputs(graph: ir.Graph, originals: Sequence[ir.Value]) -> None:
    """Undo `_hide_outputs`, and give the outputs their original names, types and shapes."""
    for place, original in enumerate(originals):
        output = graph.outputs[place]
        if (output.name or "").startswith(_ASIDE) and (size := output.producer()) and (measured := size.inputs[0]):
            graph.outputs[place] = output = measured
            graph.remove(size, safe=True)
        output.name, output.type, output.shape = original.name, original.type, original.shape
        output.doc_string = original.doc_string


def _outline_for_converter(model: ir.Model) -> Outline:
    """Outline the model with ONNX Runtime's nonstandard operators moved to a domain that the converter skips."""
    version = opset(model)
    unknown = [node for node in model.graph.all_nodes() if not node.domain and not find_schema(node.op_type, version)]
    try:
        for node in unknown:
            node.domain = _ASIDE
        light = outline(model)
    finally:
        for node in unknown:
            node.domain = ""
    light.proto.opset_import.add(domain=_ASIDE, version=1)
    return light
