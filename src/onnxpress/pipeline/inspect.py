"""`inspect`: describe an ONNX file without reading its weights."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

import onnx_ir as ir

from onnxpress.arguments import PathLike, as_path
from onnxpress.errors import OnnxpressError
from onnxpress.graph.dtypes import type_name
from onnxpress.graph.edit import attribute, kind
from onnxpress.graph.map_types import spelled
from onnxpress.graph.reading import read_model
from onnxpress.graph.runtime_versions import oldest_runtime
from onnxpress.results import InspectResult, Port, TensorReport
from onnxpress.runtime.bundle import open_bundle
from onnxpress.runtime.generation.ports import encoder_beside

_LARGEST = 8


def inspect(model: PathLike, *, precision: str | None = None) -> InspectResult:
    """Describe an ONNX file, or a bundle's file of one precision. An encoder-decoder lists the decoder's ports."""
    path = as_path(model)
    if precision is not None and path.is_file():
        raise OnnxpressError(f"--precision chooses among a bundle's files, and {path} is one file. Leave it out.")
    main = open_bundle(path).model_path(precision, hashed=False) if path.is_dir() else path
    parts = [read_model(part) for part in (main, encoder_beside(main) if path.is_dir() else None) if part]
    file, size = parts[0], sum(part.size for part in parts)
    graphs = [g for part in parts for g in (part.model.graph, *(f.graph for f in part.model.functions.values()))]
    needs = [oldest_runtime(part.model) for part in parts]
    tensors = sorted((tensor for graph in graphs for tensor in _tensors(graph)), key=lambda tensor: -tensor.size)
    by_type: Counter[str] = Counter()
    for tensor in tensors:
        by_type[tensor.dtype] += tensor.size
    by_type["graph and padding"] = max(size - by_type.total(), 0)
    return InspectResult(
        tuple(name for part in parts for name in part.files),
        size,
        file.model.ir_version,
        {domain or "ai.onnx": version for domain, version in file.model.opset_imports.items()},
        f"{file.model.producer_name or ''} {file.model.producer_version or ''}".strip(),
        dict(file.model.metadata_props),
        tuple(_port(value) for value in file.model.graph.inputs if value.const_value is None),
        tuple(map(_port, file.model.graph.outputs)),
        dict(Counter(kind(node) for graph in graphs for node in graph.all_nodes()).most_common()),
        dict(by_type.most_common()),
        tuple(tensors[:_LARGEST]),
        max(needs, key=lambda need: tuple(map(int, need.version.split(".")))),
    )


def _tensors(top: ir.Graph) -> Iterator[TensorReport]:
    named = [
        (name, value.const_value) for graph in (top, *top.subgraphs()) for name, value in graph.initializers.items()
    ]
    named += [
        (node.outputs[0].name or "", attribute(node, "value")) for node in top.all_nodes() if kind(node) == "Constant"
    ]
    for name, tensor in named:
        if tensor is not None:
            yield TensorReport(name, type_name(tensor.dtype), tuple(tensor.shape.numpy()), tensor.nbytes)


def _port(value: ir.Value) -> Port:
    shape = None if value.shape is None else tuple(d if isinstance(d, int) else d.value or "?" for d in value.shape)
    if isinstance(value.type, ir.TensorType):
        return Port(value.name or "", type_name(value.type.dtype), shape)
    return Port(value.name or "", "unknown" if value.type is None else spelled(value.type), shape)
