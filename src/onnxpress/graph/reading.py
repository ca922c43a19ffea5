"""Open an ONNX file of any size: the graph comes into memory, and large tensors stay in their files."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx
import onnx_ir as ir
from google.protobuf.message import DecodeError

from onnxpress.errors import OnnxpressError, first_line
from onnxpress.graph import wire
from onnxpress.graph.locations import data_file, refuse_lfs_pointer
from onnxpress.graph.map_types import from_proto
from onnxpress.graph.stored import FileTensor, VarintTensor
from onnxpress.graph.tensors import Chunked, Reinterpreted

MAX_NODES = 500_000
MAX_AXES = 32


@dataclass(frozen=True)
class ModelFile:
    model: ir.Model
    files: tuple[Path, ...]  # the graph file with links resolved, then its data files

    @property
    def size(self) -> int:
        return sum(file.stat().st_size for file in self.files)


def read_model(path: Path) -> ModelFile:
    """Read the model at `path` and check every reference to data. Raise OnnxpressError if the file is unusable."""
    if not path.is_file():
        found = "is a folder" if path.is_dir() else "does not exist"
        raise OnnxpressError(f"{path} {found}. Give the path of an .onnx file.")
    try:
        refuse_lfs_pointer(path)
        return _open(path, *_parse(path))
    except OSError as error:
        raise OnnxpressError(
            f"Cannot read {error.filename or path}: {error.strerror}. Check the file's name and permissions."
        ) from error
    except wire.LimitError as error:
        raise OnnxpressError(f"{path} is past a limit: {error}. Split or simplify the model.") from error
    except (wire.MalformedError, DecodeError, ir.serde.SerdeError, ValueError, TypeError) as error:
        raise OnnxpressError(
            f"{path} is not an ONNX model, or is damaged or cut short ({first_line(error)}). "
            "Export or download it again."
        ) from error


def is_onnx(path: Path) -> bool:
    """Whether the file holds an ONNX graph, with or without its data files."""
    try:
        return _parse(path)[0].ir_version > 0
    except (wire.MalformedError, wire.LimitError, DecodeError):
        return False


def _parse(path: Path) -> tuple[onnx.ModelProto, wire.Outline]:
    with path.open("rb") as file:
        outline = wire.scan(file, path.stat().st_size)
    proto = onnx.load_model_from_string(outline.model)
    if not proto.HasField("graph") or not proto.graph.output:
        raise wire.MalformedError("it holds no graph")
    return proto, outline


def _open(path: Path, proto: onnx.ModelProto, outline: wire.Outline) -> ModelFile:
    locate = functools.cache(functools.partial(data_file, path))
    files = {path.resolve(): None}
    tensors: list[Chunked] = []
    for tensor in list(_tensors(path, proto)):
        if min(tensor.dims, default=0) < 0:
            raise wire.MalformedError(f"{tensor.name!r} has a negative size")
        if len(tensor.dims) > MAX_AXES:
            raise wire.LimitError(f"{tensor.name!r} has more than {MAX_AXES} axes")
        if tensor.data_location != onnx.TensorProto.EXTERNAL:
            _check_inline(tensor)
            continue
        stored = _stored(path, tensor, outline, locate)
        if isinstance(stored, FileTensor):
            files[stored.path] = None
        tensor.ClearField("external_data")
        if stored is None or stored.nbytes < wire.LARGE_BYTES:
            tensor.ClearField("data_location")
            tensor.raw_data = b"" if stored is None else stored.tobytes()
        else:
            tensor.external_data.add(key="location", value=str(len(tensors)))
            tensors.append(stored)
    model = from_proto(proto)
    _attach(model, tensors)
    return ModelFile(model, tuple(files))


def _tensors(path: Path, proto: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Yield every tensor in the model. Raise if the graph is malformed or exceeds the size or depth limits."""
    pending: list[tuple[onnx.GraphProto | onnx.FunctionProto, int]] = [(proto.graph, 0)]
    pending += [(function, 0) for function in proto.functions]
    nodes = 0
    while pending:
        graph, depth = pending.pop()
        nodes += len(graph.node)
        if depth > wire.MAX_SUBGRAPH_DEPTH:
            raise wire.LimitError(f"its subgraphs nest more than {wire.MAX_SUBGRAPH_DEPTH} deep")
        if nodes > MAX_NODES:
            raise wire.LimitError(f"it has more than {MAX_NODES:,} nodes")
        attributes = [attribute for node in graph.node for attribute in node.attribute]
        _check_names(graph, attributes)
        if not all(attribute.type for attribute in attributes):
            raise wire.MalformedError("an attribute has no type")
        sparse = any(attribute.HasField("sparse_tensor") for attribute in attributes)
        if isinstance(graph, onnx.GraphProto):
            sparse = sparse or bool(graph.sparse_initializer)
            yield from graph.initializer
        else:
            attributes += graph.attribute_proto
        if sparse:
            raise OnnxpressError(f"{path} has sparse tensors, which are not supported. Export it with dense weights.")
        for attribute in attributes:
            yield from [attribute.t] if attribute.HasField("t") else attribute.tensors
            pending += [
                (inner, depth + 1) for inner in ([attribute.g] if attribute.HasField("g") else attribute.graphs)
            ]


def _check_names(graph: onnx.GraphProto | onnx.FunctionProto, attributes: list[onnx.AttributeProto]) -> None:
    """Raise if a name is not valid UTF-8, which protobuf signals by returning bytes in place of str."""
    names: list[object] = [attribute.name for attribute in attributes]
    for node in graph.node:
        names += [node.name, node.op_type, node.domain, *node.input, *node.output]
    if isinstance(graph, onnx.GraphProto):
        names += [item.name for items in (graph.input, graph.output, graph.initializer) for item in items]
    if not all(isinstance(name, str) for name in names):
        raise wire.MalformedError("a name in it is not text")


def _byte_size(tensor: onnx.TensorProto) -> int:
    return -(-math.prod(tensor.dims) * ir.DataType(tensor.data_type).bitwidth // 8)


def _check_inline(tensor: onnx.TensorProto) -> None:
    if tensor.data_type == onnx.TensorProto.STRING:
        return
    if tensor.HasField("raw_data") and tensor.raw_data:
        whole = len(tensor.raw_data) == _byte_size(tensor)
    else:
        held = sum(len(getattr(tensor, f"{name}_data")) for name in ("float", "int32", "int64", "double", "uint64"))
        dtype = ir.DataType(tensor.data_type)
        count = math.prod(tensor.dims) * (2 if "COMPLEX" in dtype.name else 1)
        whole = held == (_byte_size(tensor) if dtype.bitwidth < 8 else count)
        tensor.ClearField("raw_data")
    if not whole:
        raise wire.MalformedError(f"the values of {tensor.name!r} do not fill its shape")


def _stored(
    path: Path, tensor: onnx.TensorProto, outline: wire.Outline, locate: Callable[[str], Path]
) -> Chunked | None:
    """Return a lazy tensor that reads `tensor`'s values from disk, or None if it is empty."""
    place = {entry.key: entry.value for entry in tensor.external_data}
    dtype, size = ir.DataType(tensor.data_type), _byte_size(tensor)
    location, offset = place.get("location", ""), int(place.get("offset") or 0)
    if location == outline.marker:
        return _inline_payload(path.resolve(), tensor, outline.payloads[offset])
    if size == 0:
        return None
    file = locate(location)
    if offset < 0 or int(place.get("length") or size) != size:
        raise wire.MalformedError(f"{tensor.name!r} needs {size} bytes, which is not what it names in {location}")
    if offset + size > file.stat().st_size:
        raise OnnxpressError(
            f"{location} is cut short: {tensor.name!r} ends at byte {offset + size:,}, but the file has "
            f"{file.stat().st_size:,}. Download or export it again."
        )
    return FileTensor(file, offset, dtype, tensor.dims)


def _inline_payload(path: Path, tensor: onnx.TensorProto, payload: wire.Payload) -> Chunked:
    dtype, span = ir.DataType(tensor.data_type), payload.span
    if payload.field != wire.TENSOR_INT32S:
        if span.stop - span.start == _byte_size(tensor):
            return FileTensor(path, span.start, dtype, tensor.dims)
    elif dtype.bitwidth < 8:
        packed = VarintTensor(path, span, ir.DataType.UINT8, [_byte_size(tensor)])
        if packed.stored_values == packed.size:
            return Reinterpreted(packed, dtype, tensor.dims)
    elif dtype.bitwidth <= 32:
        stored = VarintTensor(path, span, dtype, tensor.dims)
        if stored.stored_values == stored.size:
            return stored
    raise wire.MalformedError(f"the values of {tensor.name!r} do not fill its shape")


def _attach(model: ir.Model, tensors: list[Chunked]) -> None:
    """Replace each placeholder ExternalTensor with the lazy tensor whose index is its location."""

    def real(tensor: ir.TensorProtocol) -> ir.TensorProtocol:
        return tensors[int(str(tensor.location))] if isinstance(tensor, ir.ExternalTensor) else tensor

    def attach_to(holder: ir.Node | ir.Function) -> None:
        for name, attribute in list(holder.attributes.items()):
            if attribute.is_ref():
                continue
            if attribute.type == ir.AttributeType.TENSOR:
                holder.attributes[name] = ir.AttrTensor(name, real(attribute.value))
            elif attribute.type == ir.AttributeType.TENSORS:
                holder.attributes[name] = ir.AttrTensors(name, [real(tensor) for tensor in attribute.value])

    for top in (model.graph, *(function.graph for function in model.functions.values())):
        for graph in (top, *top.subgraphs()):
            for value in graph.initializers.values():
                if value.const_value is not None:
                    value.const_value = real(value.const_value)
        for node in top.all_nodes():
            attach_to(node)
    for function in model.functions.values():
        attach_to(function)
