"""Carry map types, such as the output of scikit-learn's ZipMap, through `onnx_ir`, which has no class for them.

In memory, a map type is an opaque type whose name holds the serialized map type in hex.
"""

from __future__ import annotations

from collections.abc import Iterator

import onnx
import onnx_ir as ir

_DOMAIN = "onnxpress.map"


def from_proto(proto: onnx.ModelProto) -> ir.Model:
    """Deserialize `proto`, replacing its map types in place with opaque ones."""
    for declared in _types(proto):
        if declared.HasField("map_type"):
            name = declared.map_type.SerializeToString(deterministic=True).hex()
            declared.opaque_type.domain, declared.opaque_type.name = _DOMAIN, name
    return ir.serde.deserialize_model(proto)


def to_proto(model: ir.Model) -> onnx.ModelProto:
    proto: onnx.ModelProto = ir.serde.serialize_model(model)
    for declared in _types(proto):
        _restore(declared)
    return proto


def spelled(declared: ir.TypeProtocol) -> str:
    """Format a type as ONNX Runtime does, such as "seq(map(int64,tensor(float)))"."""
    proto = ir.serde.serialize_type(declared)
    _restore(_innermost(proto))
    return _spelled(proto)


def _spelled(proto: onnx.TypeProto) -> str:
    match proto.WhichOneof("value"):
        case "tensor_type":
            return f"tensor({ir.DataType(proto.tensor_type.elem_type).name.lower()})"
        case "sequence_type":
            return f"seq({_spelled(proto.sequence_type.elem_type)})"
        case "optional_type":
            return f"optional({_spelled(proto.optional_type.elem_type)})"
        case "map_type":
            return f"map({ir.DataType(proto.map_type.key_type).name.lower()},{_spelled(proto.map_type.value_type)})"
        case other:
            return (other or "unknown").removesuffix("_type")


def _restore(declared: onnx.TypeProto) -> None:
    if declared.opaque_type.domain == _DOMAIN:
        declared.map_type.CopyFrom(onnx.TypeProto.Map.FromString(bytes.fromhex(declared.opaque_type.name)))


def _innermost(declared: onnx.TypeProto) -> onnx.TypeProto:
    while (field := declared.WhichOneof("value")) in ("sequence_type", "optional_type"):
        declared = getattr(declared, str(field)).elem_type
    return declared


def _types(proto: onnx.ModelProto) -> Iterator[onnx.TypeProto]:
    """Yield every type that the model declares, unwrapped from any sequences and optionals."""
    pending: list[onnx.GraphProto | onnx.FunctionProto] = [proto.graph, *proto.functions]
    while pending:
        graph = pending.pop()
        ports = (*graph.input, *graph.output) if isinstance(graph, onnx.GraphProto) else ()
        yield from (_innermost(value.type) for value in (*ports, *graph.value_info))
        for attribute in (attribute for node in graph.node for attribute in node.attribute):
            yield from map(_innermost, [attribute.tp] if attribute.HasField("tp") else attribute.type_protos)
            pending += [attribute.g] if attribute.HasField("g") else attribute.graphs
