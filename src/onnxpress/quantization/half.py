"""Convert a graph to fp16. Inputs and outputs keep their types, except for a key/value cache added by onnxpress."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import numpy as np
import onnx_ir as ir

from onnxpress.graph.dtypes import fill_dtypes
from onnxpress.graph.edit import (
    ELEMENTWISE,
    MICROSOFT,
    Builder,
    attribute,
    insert_after,
    kind,
    made_by,
    operand,
    operands,
    replace,
    sort_and_prune,
    stored_tensor,
)
from onnxpress.graph.tensors import Converted, chunked
from onnxpress.quantization.half_plan import MASKED, HalfPlan, plan_half
from onnxpress.quantization.settings import Settings

HALF, FLOAT = ir.DataType.FLOAT16, ir.DataType.FLOAT

# ONNX Runtime removes these, or moves a Transpose across them, before it fuses a Transpose into a MatMul.
_SEEN_THROUGH = (*ELEMENTWISE, "Dropout", "Transpose")


def to_half(model: ir.Model, settings: Settings, overflowing: Iterable[str] = ()) -> dict[str, str]:
    """Convert what is safe to fp16, if the precision asks for it. Return the reason for each weight kept in fp32."""
    if not settings.precision.half:
        return {}
    fill_dtypes(model)
    plan = plan_half(model, settings.filter, overflowing)
    _apply(model, plan)
    return plan.reasons


def _apply(model: ir.Model, plan: HalfPlan) -> None:
    # Wrap each chosen node in casts, then let the casts between two of them cancel.
    build = Builder(model)
    for mask in plan.masks:
        assert mask.const_value is not None
        mask.const_value = ir.Tensor(np.asarray(np.maximum(mask.const_value.numpy(), np.float32(MASKED))))
    narrowed: dict[tuple[ir.Graph | None, ir.Value], ir.Value] = {}
    for node, (inputs, outputs) in plan.nodes.items():
        local = build.within(node.graph)
        for index in inputs:
            key = (node.graph, operand(node, index))
            if key not in narrowed:
                narrowed[key] = local.cast(key[1], HALF)
            node.replace_input_with(index, narrowed[key])
        for index in outputs:
            _widen_for_readers(local, node.outputs[index])
    sort_and_prune(model)
    for node in list(model.graph.all_nodes()):
        if kind(node) == "Cast" and attribute(node, "to") == HALF and not node.outputs[0].is_graph_output():
            _cancel(node)
    sort_and_prune(model)
    for value in list(model.graph.initializers.values()):
        _store_in_half(value)
    for node in list(model.graph.all_nodes()):
        if kind(node) == "ReduceMean":
            _shield_norm(build.within(node.graph), operand(node, 0))
    shield_transposes(model)
    sort_and_prune(model)


def _shield_norm(build: Builder, value: ir.Value) -> None:
    """Put a copy between a widening Cast and a decomposed LayerNorm.

    ONNX Runtime would fuse the two into one node with an fp16 input and an fp32 gain, which opset 17 forbids.
    """
    cast = made_by(value, "Cast")
    readers = [(node, index) for node, index in value.uses() if node.graph is build.graph]
    if cast and operand(cast, 0).dtype == HALF and any(kind(node) == "Sub" for node, _ in readers):
        copy = build.op("Sum", value)  # the runtime would remove an Identity before fusing
        for node, index in readers:
            node.replace_input_with(index, copy)


def _widen_for_readers(build: Builder, value: ir.Value) -> None:
    insert_after(value, build.cast(value, FLOAT))
    value.type = ir.TensorType(HALF)


def _cancel(narrowing: ir.Node) -> None:
    widening = made_by(operand(narrowing, 0), "Cast")
    if widening is None or attribute(widening, "to") != FLOAT:
        return
    source = operand(widening, 0)
    if source.dtype == HALF:
        replace(narrowing.outputs[0], source)
    elif source.dtype == ir.DataType.BFLOAT16 and stored_tensor(source) is not None:
        narrowing.replace_input_with(0, source)


def _store_in_half(value: ir.Value) -> None:
    """Store a constant in fp16 if all its readers cast it to fp16."""
    tensor, readers = stored_tensor(value), value.consumers()
    if tensor is None or not tensor.dtype.is_floating_point() or value.is_graph_output():
        return
    if all(kind(node) == "Cast" and attribute(node, "to") == HALF for node in readers):
        value.const_value, value.type = Converted(chunked(tensor), HALF), ir.TensorType(HALF)
        for node in readers:
            replace(node.outputs[0], value)


def narrow_ports(model: ir.Model, pairs: Sequence[tuple[ir.Value, ir.Value]]) -> None:
    """Make each input/output pair fp16 if it is only cast to and from fp16, so a cache is not cast at every step."""
    for given, result in pairs:
        readers, widening = given.consumers(), made_by(result, "Cast")
        is_narrowed = all(kind(node) == "Shape" or attribute(node, "to") == HALF for node in readers)
        if not is_narrowed or widening is None or operand(widening, 0).dtype != HALF:
            continue
        given.type = result.type = ir.TensorType(HALF)
        replace(result, operand(widening, 0))
        for node in readers:
            if kind(node) == "Cast":
                replace(node.outputs[0], given)
    sort_and_prune(model)


def shield_transposes(model: ir.Model) -> None:
    """Put a copy between an fp16 Transpose of the batch axis and its MatMul. The caller sorts the graph afterwards.

    On a CPU, ONNX Runtime widens the MatMul to fp32, swaps the Transpose with the new Cast, and fuses the two. If the
    Transpose moves the first axis, as after a batch-first LSTM, version 1.32 then crashes while loading.
    """
    build = Builder(model)
    for node in list(model.graph.all_nodes()):
        for index, value in enumerate(operands(node)) if kind(node) in ("MatMul", f"{MICROSOFT}.FusedMatMul") else ():
            is_float = value.dtype in (None, ir.DataType.FLOAT16, ir.DataType.FLOAT)
            if is_float and not made_by(value, "Sum") and _follows_batch_transpose(value):
                copy = build.within(node.graph).op("Sum", value)  # the runtime would remove an Identity
                copy.type = value.type
                node.replace_input_with(index, copy)


def _follows_batch_transpose(value: ir.Value) -> bool:
    while node := made_by(value, *_SEEN_THROUGH):
        order = list(attribute(node, "perm", ()))
        if len(order) > 2 and order[0] != 0 and node.outputs[0].dtype == ir.DataType.FLOAT16:
            return True
        changing = {source for source in operands(node) if source.const_value is None}
        if len(changing) != 1:
            return False
        (value,) = changing
    return False
