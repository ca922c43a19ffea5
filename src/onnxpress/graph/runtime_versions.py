"""The oldest ONNX Runtime that can run a graph on the CPU.

Numbers are minor versions: 19 is 1.19. They come from the wheels of 1.16 to 1.32, by their `get_all_operator_schema`
and `get_all_opkernel_def`, and by running small graphs. Each kernel's element types are not covered.
"""

from __future__ import annotations

from collections.abc import Iterator

import onnx_ir as ir

from onnxpress.graph.edit import MICROSOFT, attribute, kind
from onnxpress.results import RuntimeNeed

_OLDEST, _NEWEST = 16, 32
_UNKNOWN = _NEWEST + 1

# For each release that raised the limit, the highest IR version or opset that it accepts.
_IR_VERSIONS = {16: 9, 18: 10, 23: 11, 24: 13, 32: 14}
_OPSETS = {"": {16: 19, 17: 20, 18: 21, 21: 22, 23: 23, 24: 25, 25: 26, 32: 28}, "ai.onnx.ml": {16: 3, 17: 4, 18: 5}}
_OWN_DOMAINS = ("", "ai.onnx", "ai.onnx.ml", MICROSOFT, f"{MICROSOFT}.nchwc", f"{MICROSOFT}.experimental")

# Standard operators whose kernel came later than their opset, as (first opset affected, release with the kernel).
_LATE_KERNELS = {
    "QLinearMatMul": (21, 20),
    "LpNormalization": (22, 25),
    "DeformConv": (19, 25),
    "TensorScatter": (24, 25),
    "ai.onnx.ml.TreeEnsemble": (0, 21),
}
# ONNX Runtime's own operators, and the attributes, inputs and outputs that they gained.
_ADDED = {
    17: "MatMulNBits MatMulBnb4 RotaryEmbedding SkipSimplifiedLayerNormalization WhisperBeamSearch "
    "MultiHeadAttention:unidirectional Attention:rotary_embedding_dim",
    18: "GroupQueryAttention MatMulNBits:input4 WhisperBeamSearch:input14",
    19: "SparseAttention MatMulNBits:input5 RotaryEmbedding:is_packed_batching",
    20: "GatherBlockQuantized DecoderMaskedMultiHeadAttention DynamicTimeWarping UnfoldTensor "
    "GroupQueryAttention:smooth_softmax GroupQueryAttention:softcap",
    22: "MultiHeadAttention:input8 MultiHeadAttention:input9 MultiHeadAttention:output3 GroupQueryAttention:input9 "
    "GroupQueryAttention:input10",
    23: "QMoE GatherBlockQuantized:bits GroupQueryAttention:input11 GroupQueryAttention:output3 "
    "GroupQueryAttention:qk_output",
    24: "MoE QMoE:block_size",
    25: "GroupQueryAttention:input12 GroupQueryAttention:input13 GroupQueryAttention:kv_cache_bit_width",
    26: "CausalConvWithState LinearAttention",
    28: "MatMulNBits:weight_prepacked GroupQueryAttention:input14 GroupQueryAttention:input15",
    29: "MRotaryEmbedding GroupQueryAttention:sliding_window_cache",
    30: "EngramGate GatedAdd GatedRMSNorm LinearAttentionGate NGramHashMapping GroupQueryAttention:causal",
    31: "BranchwiseRMSNorm HyperConnectionPostMix HyperConnectionPreMix ScaledSiLU VarlenNGramHashMapping",
    32: "GatedDeltaNet GatherPacked MoEGroupRouter VarlenCausalConvWithState GroupQueryAttention:input16",
}
_ADDED_IN = {feature: release for release, features in _ADDED.items() for feature in features.split()}

Need = tuple[int, str]


def oldest_runtime(model: ir.Model) -> RuntimeNeed:
    needs = list(dict.fromkeys(_model_needs(model)))
    release = max((release for release, _ in needs if release != _UNKNOWN), default=_OLDEST)
    return RuntimeNeed(
        f"1.{release}",
        tuple(reason for needed, reason in needs if needed == release > _OLDEST),
        tuple(reason for needed, reason in needs if needed == _UNKNOWN),
    )


def _model_needs(model: ir.Model) -> Iterator[Need]:
    yield _first_with(_IR_VERSIONS, model.ir_version), f"IR version {model.ir_version}"
    opsets = {"" if domain == "ai.onnx" else domain: version for domain, version in model.opset_imports.items()}
    for domain, releases in _OPSETS.items():
        if domain in opsets:
            yield _first_with(releases, opsets[domain]), f"{domain} opset {opsets[domain]}".strip()
    for graph in (model.graph, *(function.graph for function in model.functions.values())):
        for node in graph.all_nodes():
            if node.op_identifier() not in model.functions:
                yield from _node_needs(node, opsets.get("", 0))


def _first_with(releases: dict[int, int], wanted: int) -> int:
    return next((release for release, highest in releases.items() if highest >= wanted), _UNKNOWN)


def _node_needs(node: ir.Node, opset: int) -> Iterator[Need]:
    name = kind(node)
    if node.domain not in _OWN_DOMAINS:
        yield _UNKNOWN, f"the operator {name}"
    if name in _LATE_KERNELS and opset >= _LATE_KERNELS[name][0]:
        yield _LATE_KERNELS[name][1], name
    if node.domain == MICROSOFT:
        parts = {f":{part}": f" with {part}" for part in node.attributes}
        for side, values in (("input", node.inputs), ("output", node.outputs)):
            # An omitted optional input or output still counts against an older schema's maximum.
            parts |= {f":{side}{index}": f" with {index + 1} {side}s" for index in range(len(values))}
        for part, words in {"": "", **parts}.items():
            yield _ADDED_IN.get(node.op_type + part, _OLDEST), name + words
    yield from _needs_of_values(node, name)


def _needs_of_values(node: ir.Node, name: str) -> Iterator[Need]:
    """Yield the releases needed for types and attribute values that a kernel gained without a schema change."""
    types = [None if value is None else value.dtype for value in node.inputs]
    if name in ("QuantizeLinear", "DequantizeLinear") and attribute(node, "block_size"):
        yield 19, f"{name} in blocks"
    if {ir.DataType.INT4, ir.DataType.UINT4} & set(types):
        yield 19, "four-bit tensors"
    if name == "ConvInteger" and ir.DataType.INT8 in types[:2]:
        yield 24, "ConvInteger on int8"
    if name == f"{MICROSOFT}.GatherBlockQuantized" and ir.DataType.UINT8 in types[:1]:
        yield 22, f"{name} on uint8"
    if name == f"{MICROSOFT}.MatMulNBits" and attribute(node, "bits") == 8:
        yield (
            (22, f"{name} at 8 bits") if attribute(node, "accuracy_level") == 4 else (23, f"{name} at 8 bits in float")
        )
    if name == f"{MICROSOFT}.MatMulNBits" and attribute(node, "accuracy_level") == 4 and ir.DataType.FLOAT16 in types:
        yield 23, f"{name} in fp16 at accuracy level 4"  # 1.22 loads it, but returns NaN on x86
    if name == f"{MICROSOFT}.MatMulNBits" and attribute(node, "bits") == 2:
        yield (28, f"{name} at 2 bits in fp16") if ir.DataType.FLOAT16 in types else (24, f"{name} at 2 bits")
