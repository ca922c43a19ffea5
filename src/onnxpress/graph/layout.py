"""Compute the offset of every byte of an ONNX file before any weight is read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from onnxpress.errors import OnnxpressError, first_line
from onnxpress.graph import wire
from onnxpress.graph.map_types import to_proto
from onnxpress.graph.tensor_writer import Placed
from onnxpress.graph.tensors import Computed, Deferred, Reinterpreted

PROTOBUF_LIMIT = 2**31 - 1
# Windows maps files at multiples of 64 KiB, and other systems at multiples of 4 KiB.
_PAGE, _WINDOWS_PAGE, _WINDOWS_PAGE_FROM = 1 << 12, 1 << 16, 1 << 23


@dataclass(frozen=True)
class FileLayout:
    size: int
    fixed: list[tuple[int, bytes]]  # (offset, bytes) for everything but the large tensors
    placed: list[Placed]


@dataclass(frozen=True)
class Outline:
    """A model's protobuf without its large initializers, which are listed separately."""

    proto: onnx.ModelProto
    large: list[tuple[onnx.TensorProto, ir.TensorProtocol]]  # (header with name, type and shape; values)


def outline(model: ir.Model) -> Outline:
    tensors = {
        value: value.const_value
        for value in model.graph.initializers.values()
        if value.const_value is not None and _is_streamed(value.const_value)
    }
    try:
        for value in tensors:
            value.const_value = ir.ExternalTensor("", 0, 0, tensors[value].dtype, shape=_shape(tensors[value]), name="")
        proto = to_proto(model)
    except ir.serde.SerdeError as error:
        cause: BaseException = error
        while cause.__cause__ is not None:
            cause = cause.__cause__
        raise OnnxpressError(
            f"The model holds something that ONNX cannot store, so it is probably damaged ({first_line(cause)}). "
            "Export it again."
        ) from error
    finally:
        for value, tensor in tensors.items():
            value.const_value = tensor
    names = {value.name for value in tensors}
    small = [tensor for tensor in proto.graph.initializer if tensor.name not in names]
    del proto.graph.initializer[:]
    proto.graph.initializer.extend(small)
    heads = [
        (onnx.TensorProto(name=value.name, data_type=tensor.dtype, dims=_shape(tensor).numpy()), tensor)
        for value, tensor in tensors.items()
    ]
    return Outline(proto, heads)


def is_large(tensor: ir.TensorProtocol) -> bool:
    return tensor.dtype != ir.DataType.STRING and tensor.nbytes >= wire.LARGE_BYTES


def _is_streamed(tensor: ir.TensorProtocol) -> bool:
    return is_large(tensor) or isinstance(tensor, Computed | Deferred | Reinterpreted)


def _shape(tensor: ir.TensorProtocol) -> ir.Shape:
    return ir.Shape(tensor.shape.numpy())


def one_file(model: Outline) -> FileLayout:
    """Lay out the model with its weights inline. They are the graph's last fields, so they can be filled in later."""
    rest = onnx.ModelProto()
    rest.CopyFrom(model.proto)
    rest.ClearField("graph")
    graph = model.proto.graph.SerializeToString(deterministic=True)
    heads = []
    for head, tensor in model.large:
        fields = head.SerializeToString() + wire.header(wire.TENSOR_RAW, tensor.nbytes)
        heads.append(wire.header(wire.GRAPH_INITIALIZER, len(fields) + tensor.nbytes) + fields)
    graph_size = len(graph) + sum(map(len, heads)) + sum(tensor.nbytes for _, tensor in model.large)
    start = rest.SerializeToString(deterministic=True) + wire.header(wire.MODEL_GRAPH, graph_size) + graph
    fixed, placed, offset = [(0, start)], [], len(start)
    for fields, (_, tensor) in zip(heads, model.large, strict=True):
        fixed.append((offset, fields))
        placed.append(Placed(tensor, offset + len(fields)))
        offset += len(fields) + tensor.nbytes
    return FileLayout(offset, fixed, placed)


def chunks(model: Outline, max_bytes: int | None) -> tuple[FileLayout, ...]:
    """Lay out the weights in data files of at most `max_bytes`. A weight larger than that gets its own file."""
    files: list[FileLayout] = []
    placed: list[Placed] = []
    end = 0
    for _, tensor in model.large:
        offset = end + -end % (_WINDOWS_PAGE if tensor.nbytes >= _WINDOWS_PAGE_FROM else _PAGE)
        if end and max_bytes is not None and offset + tensor.nbytes > max_bytes:
            files.append(FileLayout(end, [], placed))
            placed, offset = [], 0
        placed.append(Placed(tensor, offset))
        end = offset + tensor.nbytes
    return (*files, FileLayout(end, [], placed))


def graph_file(model: Outline, data: Sequence[FileLayout], locations: Sequence[str]) -> FileLayout:
    """Lay out the graph file, whose weights refer to their offsets in the data files named `locations`."""
    proto = onnx.ModelProto()
    proto.CopyFrom(model.proto)
    places = [(location, item.offset) for location, file in zip(locations, data, strict=True) for item in file.placed]
    for (head, tensor), (location, offset) in zip(model.large, places, strict=True):
        reference = proto.graph.initializer.add()
        reference.CopyFrom(head)
        reference.data_location = onnx.TensorProto.EXTERNAL
        for key, value in (("location", location), ("offset", offset), ("length", tensor.nbytes)):
            reference.external_data.add(key=key, value=str(value))
    content = proto.SerializeToString(deterministic=True)
    return FileLayout(len(content), [(0, content)], [])


def to_bytes(model: ir.Model) -> bytes:
    """Serialize a small model in memory, with its weights inline."""
    content: bytes = to_proto(model).SerializeToString()
    return content
