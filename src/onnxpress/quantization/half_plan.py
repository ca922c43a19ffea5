"""Decide which nodes can run in fp16.

Half precision starts where the weights are, at matmuls, convolutions and embeddings, and flows on through operators
that cannot blow a value up. Anything else (sums, powers, exponentials, ranges, rounding) stays in fp32, and so does
all that follows it as far as the next weight. That keeps a norm's statistics in fp32 however it is decomposed.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnxpress.graph.dtypes import ONE_FLOAT_TYPE, float_outputs, signature
from onnxpress.graph.edit import MICROSOFT, constant, kind, made_by, operand, opset, stored_tensor
from onnxpress.graph.tensors import chunked
from onnxpress.quantization.fragile import find_fragile
from onnxpress.quantization.grid import floats, require_finite
from onnxpress.quantization.settings import Filter
from onnxpress.quantization.sites import MIN_VALUES, find_weights

# Masks are clamped to this: it hides a key as well as -3e38 does, and a second mask can be added to it in fp16.
MASKED = -30000.0
_LARGEST, _SMALLEST = float(np.finfo(np.float16).max), float(np.finfo(np.float16).smallest_normal)

_ATTENTION = frozenset(f"{MICROSOFT}.{name}" for name in ("Attention", "MultiHeadAttention", "GroupQueryAttention"))
_HEAVY = _ATTENTION | {"MatMul", "Gemm", "Conv", "ConvTranspose", "Einsum", "LSTM", "GRU", "RNN", "Attention"}
_HEAVY |= {f"{MICROSOFT}.{name}" for name in ("FusedMatMul", "RotaryEmbedding")}
_MOVING = frozenset(
    {"Identity", "Reshape", "Transpose", "Squeeze", "Unsqueeze", "Flatten", "Expand", "Tile", "Concat", "Split"}
    | {"Slice", "Gather", "GatherND", "GatherElements", "ScatterND", "Pad", "Where", "Trilu", "DepthToSpace"}
    | {"SpaceToDepth", "Dropout"}
)
_REARRANGING = ("Identity", "Transpose", "Reshape", "Squeeze", "Unsqueeze", "Flatten", "Slice", "Split", "Expand")
_ARITHMETIC = frozenset({"Add", "Sum", "Sub", "Mul", "Div", "Neg", "Abs", "Min", "Max", "Clip"})
_BOUNDED = ONE_FLOAT_TYPE | (
    {"Relu", "LeakyRelu", "PRelu", "Gelu", "Erf", "Tanh", "Sigmoid", "HardSigmoid", "HardSwish", "Softmax"}
    | {"MaxPool", "AveragePool", "GlobalAveragePool", "GlobalMaxPool", "ReduceMax", "ReduceMin", "Resize"}
    | {"RMSNormalization", "RotaryEmbedding"}
)
_SAFE = _HEAVY | _MOVING | _ARITHMETIC | _BOUNDED


@dataclass
class HalfPlan:
    nodes: dict[ir.Node, tuple[list[int], list[int]]] = field(default_factory=dict)  # (input, output) indices
    masks: set[ir.Value] = field(default_factory=set)  # constants to clamp
    reasons: dict[str, str] = field(default_factory=dict)  # why a weight stays in fp32


def plan_half(model: ir.Model, filter: Filter, overflowing: Iterable[str] = ()) -> HalfPlan:
    """Choose the nodes to run in fp16. `overflowing` names the values that were measured as too large for fp16."""
    plan, too_large = HalfPlan(masks=set(_mask_constants(model))), set(overflowing)
    half: set[ir.Value] = set()
    harmless = _reach(plan.masks, _MOVING | _ARITHMETIC)  # values derived from masks, which may be fp16 or fp32
    aliases = {weight.value: weight.names for weight in find_weights(model)}
    fragile = find_fragile(model)

    @functools.cache
    def misfit(value: ir.Value) -> str | None:
        return None if value in plan.masks else _misfit(value)

    for node in model.graph.all_nodes():
        if kind(node) == "Cast" and operand(node, 0).dtype == ir.DataType.FLOAT16:
            half.add(node.outputs[0])
        slots = _float_slots(node, opset(model))
        if slots is None:
            continue
        inputs, outputs = [operand(node, index) for index in slots[0]], [node.outputs[index] for index in slots[1]]
        sources = {value: _constant_behind(value) for value in inputs}
        constants = [source for source in sources.values() if source is not None]
        changing = [value for value, source in sources.items() if source is None]
        weights = [value for value in constants if value in aliases]
        starts = kind(node) in _HEAVY or (bool(weights) and kind(node) in _MOVING | ONE_FLOAT_TYPE)
        flows = any(value in half for value in changing) and all(v in half or v in harmless for v in changing)
        if not starts and not flows:
            continue
        names = [node.name or "", node.op_type, *(value.name or "" for value in constants)]
        if kind(node) in _REARRANGING:  # a weight's view is filtered like the nodes that use the weight
            names += [name for value in weights for name in aliases[value]]
        reason = filter.objection(names) or fragile.get(node)
        if any(value.name in too_large for value in (*inputs, *outputs)):
            reason = reason or "its activations overflow fp16"
        if kind(node) == "Mul" and len(set(inputs)) == 1:
            reason = reason or "a square overflows fp16"
        reason = reason or next((why for why in map(misfit, constants) if why), None)
        if reason:
            plan.reasons.update({value.name or "": reason for value in weights})
        else:
            plan.nodes[node] = slots
            half.update(outputs)
    return plan


def _float_slots(node: ir.Node, version: int) -> tuple[list[int], list[int]] | None:
    """Return the indices of the inputs and outputs that must become fp16 together, or None if the node cannot."""
    if kind(node) not in _SAFE or not node.outputs or node.outputs[0].dtype != ir.DataType.FLOAT:
        return None
    present = [(index, value) for index, value in enumerate(node.inputs) if value is not None]
    found = signature(kind(node), version)
    if found is None:
        if kind(node) not in ONE_FLOAT_TYPE or any(value.dtype is None for _, value in present):
            return None
        outputs = [index for index in float_outputs(node) if node.outputs[index].name]
        return [index for index, value in present if value.dtype == ir.DataType.FLOAT], outputs
    variables = {found.of_output(0)}
    if kind(node) in ("Attention", "RMSNormalization"):  # their schemas have several float type variables
        variables |= {found.of_input(index) for index, value in present if value.dtype == ir.DataType.FLOAT}
    if not all("tensor(float16)" in found.allowed[variable] for variable in variables):
        return None
    inputs = [index for index, _ in present if found.of_input(index) in variables]
    named = [index for index, value in enumerate(node.outputs) if value.name]
    return inputs, [index for index in named if found.of_output(index) in variables]


def _constant_behind(value: ir.Value) -> ir.Value | None:
    while (node := made_by(value, "Cast", *_REARRANGING)) is not None:
        value = operand(node, 0)
    tensor = stored_tensor(value)
    return value if tensor is not None and tensor.dtype.is_floating_point() else None


def _misfit(value: ir.Value) -> str | None:
    """Return the reason that a constant's values do not fit fp16, or None if they fit."""
    stored = stored_tensor(value)
    assert stored is not None
    tensor, largest = chunked(stored), 0.0
    for rows in tensor.bands() if tensor.size else ():
        band = floats(tensor, rows)
        extreme = np.maximum(band.max(), -band.min())
        if tensor.size >= MIN_VALUES and np.isnan(extreme):
            require_finite(extreme, value.name or "")
        largest = max(largest, float(extreme))
    if largest > _LARGEST:
        return f"it or its bias reaches {largest:.3g}, past the range of fp16"
    return f"it or its bias is no larger than {largest:.3g}, too small for fp16" if 0 < largest < _SMALLEST else None


def _mask_constants(model: ir.Model) -> Iterable[ir.Value]:
    """Yield the attention mask constants: those too negative for fp16 that flow into a softmax or attention."""
    for value in model.graph.initializers.values():
        values = constant(value) if value.dtype == ir.DataType.FLOAT else None
        if values is not None and values.size and values.min() < -_LARGEST and values.max() <= 1:
            readers = {kind(node) for end in _reach([value], _MOVING | _ARITHMETIC) for node in end.consumers()}
            if readers & {"Softmax", "Attention", *_ATTENTION}:
                yield value


def _reach(starts: Iterable[ir.Value], through: frozenset[str]) -> set[ir.Value]:
    seen, pending = set(starts), list(starts)
    while pending:
        for node in pending.pop().consumers():
            if kind(node) in through or kind(node) == "Cast":
                pending += [value for value in node.outputs if value not in seen]
                seen.update(node.outputs)
    return seen
