"""Carry out a plan: point every reader of each chosen weight at its quantized form."""

from __future__ import annotations

import dataclasses

import numpy as np
import onnx_ir as ir

from onnxpress.errors import OnnxpressError
from onnxpress.graph.dtypes import fill_dtypes
from onnxpress.graph.edit import (
    Builder,
    attribute,
    kind,
    operand,
    optional,
    replace,
    sort_and_prune,
    weight_of,
)
from onnxpress.graph.layers import following_vector
from onnxpress.graph.opsets import with_opset
from onnxpress.graph.shapes import Shapes
from onnxpress.quantization.activations import ActivationCoder
from onnxpress.quantization.balancing import input_factors
from onnxpress.quantization.blocks import BlockFormat
from onnxpress.quantization.decoding import as_type, decode_rows, decode_whole
from onnxpress.quantization.half import shield_transposes
from onnxpress.quantization.plan import Choice, Plan
from onnxpress.quantization.qdq import STATIC, insert_qdq
from onnxpress.quantization.schemes import find_scheme, quantizes_activations
from onnxpress.quantization.schemes.scheme import Multiplication, Scheme
from onnxpress.quantization.schemes.weight_only import BLOCKED_DEQUANTIZE_OPSET
from onnxpress.quantization.settings import Settings
from onnxpress.quantization.sites import Role, Site, Weight, find_weights
from onnxpress.quantization.store import Store

_PER_CHANNEL_OPSET = 13


def check_settings(settings: Settings) -> None:
    precision, asked = settings.precision, settings.asked_granularity
    if precision.scheme is None:
        if asked or not settings.symmetric:
            raise OnnxpressError(f"{precision.name} has no scales, so granularity and symmetry do not apply to it.")
        return
    if quantizes_activations(settings) and settings.target.on_gpu:
        raise OnnxpressError(
            "A GPU hands int8 matmuls back to the CPU. Use fp16, int8-weights or int4-fp16 with --target gpu."
        )
    offered = find_scheme(precision.scheme).granularities
    if asked not in (None, *offered):
        raise OnnxpressError(
            f"{precision.name} has no kernel for scales by {asked}, only by {' or '.join(offered)}. "
            "int8-weights takes any granularity."
        )


def needed_opset(settings: Settings) -> int:
    if settings.precision.scheme is None:
        return 1
    blocks = (settings.asked_granularity or find_scheme(settings.precision.scheme).granularities[0]) == "block"
    return BLOCKED_DEQUANTIZE_OPSET if blocks and not settings.target.runtime_operators else _PER_CHANNEL_OPSET


def ready_for(model: ir.Model, settings: Settings) -> ir.Model:
    """Return `model`, or a copy in a newer opset if `settings` need one, with its element types filled in."""
    model = with_opset(model, needed_opset(settings), f"{settings.precision.name} for {settings.target.name}")
    fill_dtypes(model)
    return model


def apply_plan(model: ir.Model, plan: Plan, settings: Settings, shapes: Shapes | None = None) -> None:
    """Quantize `model` in place as `plan` says. `shapes` only enable faster nodes for quantizing activations."""
    build, coder = Builder(model), ActivationCoder(shapes)
    work: list[tuple[Site, Scheme, Store]] = []
    for weight in find_weights(model):
        choice = plan[weight.name]
        if choice.scheme is not None and choice.scheme != STATIC:
            scheme, stores = find_scheme(choice.scheme), stores_for(build, weight, choice, settings)
            work += [(site, scheme, stores[site.channel_axis]) for site in weight.sites]
    # In the graph's order, since a later site may share what an earlier one built.
    order = {node: index for index, node in enumerate(model.graph.all_nodes())}
    replaced: list[tuple[ir.Value, ir.Value]] = []
    for site, scheme, store in sorted(work, key=lambda item: (order[item[0].node], item[0].index)):
        local = build.within(site.node.graph)
        if site.role is Role.MATMUL:
            replaced.append(_quantized_matmul(local, settings, scheme, store, site, coder))
        elif site.role is Role.LOOKUP:
            rows = decode_rows(local, store, operand(site.node, 1))
            replaced.append((site.node.outputs[0], as_type(local, rows, ir.DataType.FLOAT, site.dtype)))
        else:
            values = decode_whole(local, store, at_load=settings.target.runtime_operators)
            values = local.op("Transpose", values, perm=[1, 0]) if site.transposed else values
            site.node.replace_input_with(site.index, as_type(local, values, ir.DataType.FLOAT, site.dtype))
    insert_qdq(build, plan)
    # Replace last, so that every site above saw the values that `shapes` and the plan know.
    for old, new in replaced:
        new.dtype = new.dtype or old.dtype or ir.DataType.FLOAT
        replace(old, new)
    if replaced:  # a model that came in fp16 may now have a Cast between a Transpose and a MatMul
        shield_transposes(model)
    sort_and_prune(model)


def stores_for(build: Builder, weight: Weight, choice: Choice, settings: Settings) -> dict[int, Store]:
    """Return a store for each channel axis that the weight's readers use."""
    scheme = find_scheme(choice.scheme or "")
    # Calibrated weights are smoothed already, and per-tensor granularity asks for the plainest form.
    balance = scheme.balances_inputs and choice.rounded is None and settings.granularity != "tensor"
    factors = {axis: input_factors(weight.matrix, axis) if balance else None for axis in weight.channel_axes}
    format = choice.format or scheme.format(weight, settings)
    if isinstance(format, BlockFormat) and any(own is not None for own in factors.values()):
        format = dataclasses.replace(format, scale_dtype=ir.DataType.FLOAT)  # a scaled input could overflow fp16
    return {axis: Store(build, weight, choice, format, axis, own) for axis, own in factors.items()}


def _quantized_matmul(
    build: Builder, settings: Settings, scheme: Scheme, store: Store, site: Site, coder: ActivationCoder
) -> tuple[ir.Value, ir.Value]:
    """Build the quantized form of a MatMul or Gemm. Returns the old output and its replacement."""
    node, x = site.node, operand(site.node, 0)
    asked = settings.precision.scheme  # a weight that falls back to another scheme keeps this one's `exact_input`
    exact_input = asked is not None and find_scheme(asked).exact_input and not settings.is_measured

    def multiply(x: ir.Value, bias: ir.Value | None) -> ir.Value:
        shift = store.choice.bias_shift
        if shift is not None:
            base = None if bias is None else weight_of(bias).numpy()
            corrected = (shift if base is None else base + shift).astype(site.dtype.numpy())
            bias = build.weight(f"{store.weight.name}.bias", corrected)
        return scheme.multiply(Multiplication(build, settings.target, store, site.dtype, x, bias, coder, exact_input))

    def times(value: ir.Value, factor: float) -> ir.Value:
        return value if factor == 1 else build.op("Mul", value, np.array(factor, site.dtype.numpy()))

    if kind(node) == "MatMul":
        bias, output = following_vector(node.outputs[0], store.channels)
        return output, multiply(x, bias)
    x = build.op("Transpose", x, perm=[1, 0]) if attribute(node, "transA", 0) else x
    result = times(multiply(x, None), attribute(node, "alpha", 1.0))
    if (addend := optional(node, 2)) is not None and attribute(node, "beta", 1.0):
        result = build.op("Add", result, times(addend, attribute(node, "beta", 1.0)))
    return node.outputs[0], result
