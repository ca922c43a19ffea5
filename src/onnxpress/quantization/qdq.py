"""Static int8 for convolutions: wrap each operator of the QDQ region in DequantizeLinear and QuantizeLinear.

Runtimes fuse each such triple into one integer kernel. The ranges come from calibration, so only tuning can choose
this.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxpress.graph.edit import ELEMENTWISE, Builder, kind, replace
from onnxpress.graph.layers import Convolution, convolution_at
from onnxpress.quantization.channels import ChannelFormat
from onnxpress.quantization.plan import Choice, Plan, Range
from onnxpress.quantization.qdq_region import QdqStep, find_qdq_region
from onnxpress.runtime.tensors import Array

_COMPUTING = ELEMENTWISE - {"Identity", "Cast"}

STATIC = "int8-static"
_LARGEST_BIAS = 2.0**30  # the other half of int32's range is for the accumulated products
_SMALLEST_BIAS_SCALE = 1e-30


@dataclass(frozen=True)
class _Quantized:
    integers: ir.Value
    range: Range


def insert_qdq(build: Builder, plan: Plan) -> None:
    chosen = {name: choice for name, choice in plan.items() if choice.scheme == STATIC}
    if not chosen:
        return
    ranges = {name: range for choice in chosen.values() for name, range in choice.ranges.items()}
    nodes = {node for node in build.graph if (found := convolution_at(node)) and found.name in chosen}
    steps = find_qdq_region(build.model, nodes)
    quantized: dict[ir.Value, _Quantized] = {}
    for step in steps:
        for index, value in enumerate(step.inputs):
            if value not in quantized:
                quantized[value] = _quantize(build, value, ranges[value.name or ""])
            step.node.replace_input_with(index, _dequantize(build, quantized[value]))
        given = quantized[step.inputs[0]].range
        if step.node in nodes:
            convolution = Convolution(step.node)
            store_constants(build, convolution, chosen[convolution.name], given.scale)
        elif kind(step.node) == "ReduceMean":  # only GlobalAveragePool has an integer kernel
            step.node.op_type = "GlobalAveragePool"
            step.node.attributes.clear()
            step.node.resize_inputs(1)
        for value in step.outputs:
            range = given if step.keeps_range else ranges[value.name or ""]
            quantized[value] = _quantize(build, step.node.outputs[0] if _does_the_clamps(range, step) else value, range)
    for value in (value for step in steps for value in step.outputs):
        _leave_region(build, value, quantized[value])


def _does_the_clamps(range: Range, step: QdqStep) -> bool:
    return bool(step.clamps) and range.zero_point == 0 and 255 * range.scale <= step.ceiling * (1 + 1e-5)


def _quantize(build: Builder, value: ir.Value, range: Range) -> _Quantized:
    return _Quantized(build.op("QuantizeLinear", value, range.scale, np.uint8(range.zero_point)), range)


def _dequantize(build: Builder, quantized: _Quantized) -> ir.Value:
    result = build.op(
        "DequantizeLinear", quantized.integers, quantized.range.scale, np.uint8(quantized.range.zero_point)
    )
    result.dtype = ir.DataType.FLOAT
    return result


def _leave_region(build: Builder, value: ir.Value, quantized: _Quantized) -> None:
    """Make the remaining readers of `value` read its quantized form. A step with a float reader would not be fused."""
    quantizer = quantized.integers.producer()
    assert quantizer is not None
    source = quantizer.inputs[0]
    for node, index in value.uses():
        if kind(node) in ("Shape", "Size"):
            node.replace_input_with(index, quantized.integers)
        elif kind(node) in _COMPUTING:
            node.replace_input_with(index, _dequantize(build, quantized))
    # If a float layer lies between DequantizeLinear and QuantizeLinear, ONNX Runtime quantizes its weights itself,
    # per tensor. It looks through pools and reshapes for that pattern, but not through arithmetic, so use Cast and Mul.
    steps = build.cast(quantized.integers, ir.DataType.FLOAT)
    steps = build.op("Sub", steps, float(quantized.range.zero_point)) if quantized.range.zero_point else steps
    decoded = build.op("Mul", steps, quantized.range.scale)
    decoded.dtype = ir.DataType.FLOAT
    replace(value, decoded)
    quantizer.replace_input_with(0, source)


def kernel_format(convolution: Convolution) -> ChannelFormat:
    """Return a format with bounded pairs, since AVX2 kernels add rows 2k and 2k + 1 of `kernel_matrix` in 16 bits.

    Depthwise kernels add in 32 bits, and need no bound.
    """
    return ChannelFormat(bounded_pairs=not convolution.is_depthwise)


def kernel_matrix(convolution: Convolution) -> Array:
    """Return the kernel as a matrix of shape [kernel positions * input channels per group, output channels]."""
    kernel = convolution.kernel
    return np.ascontiguousarray(kernel.read().reshape(*kernel.dims[:2], -1).T).reshape(-1, kernel.height)


def store_constants(build: Builder, convolution: Convolution, choice: Choice, input_scale: float) -> None:
    """Give the node an int8 kernel and an int32 bias, each behind a DequantizeLinear."""
    assert choice.rounded is not None and choice.bias_shift is not None
    name, dims = convolution.name, convolution.kernel.dims
    steps, wanted = choice.rounded.steps, choice.rounded.grid.scale
    bias = convolution.bias.astype(np.float64) + choice.bias_shift
    # The bias's scale is the input's times the kernel's. A channel of tiny weights needs a larger one to fit int32.
    least = np.maximum(np.abs(bias) / _LARGEST_BIAS, _SMALLEST_BIAS_SCALE) / input_scale
    scale = np.maximum(wanted, least).astype(np.float32)
    integers, coarser = steps.astype(np.int8), scale > wanted
    integers[coarser] = np.trunc(steps[coarser] * (wanted / scale)[coarser, None])  # rounding up could overflow a pair
    integers = np.ascontiguousarray(integers.reshape(dims[0], -1, dims[1]).swapaxes(1, 2)).reshape(dims)
    bias_scale = scale * np.float32(input_scale)

    kernel = (build.weight(f"{name}.codes", integers), build.weight(f"{name}.scale", scale), np.zeros(dims[0], np.int8))
    sums = (
        build.weight(f"{name}.bias.codes", np.rint(bias / bias_scale).astype(np.int32)),
        build.weight(f"{name}.bias.scale", bias_scale),
    )
    convolution.set_bias(build.op("DequantizeLinear", *sums, axis=0))
    convolution.node.replace_input_with(1, build.op("DequantizeLinear", *kernel, axis=0))
