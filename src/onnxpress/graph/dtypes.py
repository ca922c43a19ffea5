"""Infer each value's element type from the operators' signatures, which works even where shapes are unknown."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import onnx
import onnx_ir as ir

from onnxpress.graph.edit import FLOATS, MICROSOFT, attribute, kind, operands, opset, subgraphs

_FLOAT_NAMES = {"FLOAT": "fp32", "FLOAT16": "fp16", "BFLOAT16": "bf16", "DOUBLE": "fp64"}
# ONNX Runtime's operators whose float inputs all share one type, and the outputs that have that type too. Caches and
# residual sums do, and statistics do not.
_FLOAT_OUTPUTS = {
    f"{MICROSOFT}.{name}": indices
    for indices, names in {
        (0,): ("RotaryEmbedding", "BiasGelu", "FastGelu", "Gelu", "QuickGelu", "FusedMatMul", "MatMulNBits"),
        (0, 1): ("Attention",),
        (0, 1, 2, 3): ("MultiHeadAttention", "GroupQueryAttention"),
        (0, 2): ("EmbedLayerNormalization",),
        (0, 3): ("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"),
    }.items()
    for name in names
}
# Operators without a signature in `onnx` whose float inputs and first output all share one type.
ONE_FLOAT_TYPE = frozenset({"SimplifiedLayerNormalization", "LayerNormalization", *_FLOAT_OUTPUTS})


def float_outputs(node: ir.Node) -> list[int]:
    """Return the indices of a `ONE_FLOAT_TYPE` node's outputs that have the type of its float inputs."""
    return [index for index in _FLOAT_OUTPUTS.get(kind(node), (0,)) if index < len(node.outputs)]


@dataclass(frozen=True)
class Signature:
    """An operator's type variable, or fixed type, for each input and output. The last covers variadic ones."""

    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    allowed: dict[str, frozenset[str]]

    def of_input(self, index: int) -> str:
        return self.inputs[min(index, len(self.inputs) - 1)] if self.inputs else ""

    def of_output(self, index: int) -> str:
        return self.outputs[min(index, len(self.outputs) - 1)]


@functools.cache
def find_schema(operator: str, version: int) -> onnx.defs.OpSchema | None:
    try:
        return onnx.defs.get_schema(operator, version)
    except onnx.defs.SchemaError:
        return None


@functools.cache
def signature(operator: str, version: int) -> Signature | None:
    schema = find_schema(operator, version)
    if schema is None:
        return None
    parameters = (*schema.inputs, *schema.outputs)
    return Signature(
        tuple(item.type_str for item in schema.inputs),
        tuple(item.type_str for item in schema.outputs),
        {item.type_str: frozenset(item.types) for item in parameters},
    )


def fill_dtypes(model: ir.Model) -> None:
    """Set the element type of each untyped value, wherever it can be inferred."""
    for value in model.graph.initializers.values():
        if value.const_value is not None:
            value.dtype = value.const_value.dtype
    _fill_graph(model.graph, opset(model))


def _fill_graph(graph: ir.Graph, version: int) -> None:
    for node in graph:
        for inner in subgraphs(node):
            _fill_graph(inner, version)
        for value, dtype in zip(node.outputs, _output_types(node, version), strict=False):
            if value.name != "" and value.type is None and dtype is not None:
                value.dtype = dtype


def _output_types(node: ir.Node, version: int) -> list[ir.DataType | None]:
    operator = kind(node)
    if operator == "Cast":
        return [ir.DataType(attribute(node, "to"))]
    if operator in ("ConstantOfShape", "Constant"):
        value = attribute(node, "value")
        return [value.dtype if value is not None else ir.DataType.FLOAT if operator != "Constant" else None]
    if operator in ("If", "Loop", "Scan"):
        results = next(subgraphs(node)).outputs[operator == "Loop" :]
        return [_tensor_type(value) for value in results]
    if "dtype" in node.attributes and operator.startswith(("Random", "EyeLike", "Bernoulli", "Multinomial")):
        return [ir.DataType(attribute(node, "dtype"))]
    if operator in ONE_FLOAT_TYPE or node.domain == "onnxpress":
        dtype, shared = next((v.dtype for v in operands(node) if v.dtype in FLOATS), None), float_outputs(node)
        return [dtype if index in shared else None for index in range(len(node.outputs))]
    found = signature(operator, version)
    if found is None:
        return []
    bound = {
        found.of_input(index): _tensor_type(value) for index, value in enumerate(node.inputs) if _tensor_type(value)
    }
    variables = [found.of_output(index) for index in range(len(node.outputs))]
    return [bound.get(variable) or _only_type(found.allowed[variable]) for variable in variables]


def _tensor_type(value: ir.Value | None) -> ir.DataType | None:
    return value.dtype if value is not None and isinstance(value.type, ir.TensorType) else None


def _only_type(allowed: frozenset[str]) -> ir.DataType | None:
    """Return the element type if a schema allows exactly one type, and that is a tensor, such as "tensor(float)"."""
    spelled = next(iter(allowed)) if len(allowed) == 1 else ""
    is_tensor = spelled.startswith("tensor(")
    return ir.DataType[spelled.removeprefix("tensor(").removesuffix(")").upper()] if is_tensor else None


def type_name(dtype: ir.DataType) -> str:
    """Return the type's name as reports show it, such as "fp16" or "int8"."""
    return _FLOAT_NAMES.get(dtype.name, dtype.name.lower())
