"""int8-static: a convolution on codes whose ranges calibration has fixed. Only tuning can choose it.

A kernel is rounded as a matrix with its taps outermost and its input channels innermost. Each of ONNX Runtime's AVX2
kernels adds the rows 2k and 2k + 1 of that matrix in 16 bits, save the depthwise ones, which add in 32.
"""

from __future__ import annotations

import numpy as np

from onnxpress.graph.convolutions import Convolution
from onnxpress.graph.edit import Builder
from onnxpress.quantization.channels import ChannelFormat
from onnxpress.quantization.plan import Choice
from onnxpress.runtime.tensors import Array

STATIC = "int8-static"
_LARGEST_BIAS = 2.0**30  # the other half of int32 is for the sum
_SMALLEST_BIAS_SCALE = 1e-30


def kernel_format(convolution: Convolution) -> ChannelFormat:
    return ChannelFormat(bounded_pairs=not convolution.is_depthwise)


def kernel_matrix(convolution: Convolution) -> Array:
    """[taps * input channels of one group, output channels]"""
    kernel = convolution.kernel
    return np.ascontiguousarray(kernel.read().reshape(*kernel.dims[:2], -1).T).reshape(-1, kernel.height)


def store_constants(build: Builder, convolution: Convolution, choice: Choice, input_scale: float) -> None:
    """Give the node an int8 kernel and an int32 bias, each behind a DequantizeLinear."""
    assert choice.rounded is not None and choice.bias_shift is not None
    name, dims = convolution.name, convolution.kernel.dims
    steps, wanted = choice.rounded.steps, choice.rounded.grid.scale
    bias = convolution.bias.astype(np.float64) + choice.bias_shift
    # The bias counts in steps of the sum. A channel whose weights have all but died needs coarser ones to hold it.
    least = np.maximum(np.abs(bias) / _LARGEST_BIAS, _SMALLEST_BIAS_SCALE) / input_scale
    scale = np.maximum(wanted, least).astype(np.float32)
    codes, coarser = steps.astype(np.int8), scale > wanted
    codes[coarser] = np.trunc(steps[coarser] * (wanted / scale)[coarser, None])  # rounding up could overflow a pair
    codes = np.ascontiguousarray(codes.reshape(dims[0], -1, dims[1]).swapaxes(1, 2)).reshape(dims)
    bias_scale = scale * np.float32(input_scale)

    kernel = (build.weight(f"{name}.codes", codes), build.weight(f"{name}.scale", scale), np.zeros(dims[0], np.int8))
    sums = (
        build.weight(f"{name}.bias.codes", np.rint(bias / bias_scale).astype(np.int32)),
        build.weight(f"{name}.bias.scale", bias_scale),
    )
    convolution.set_bias(build.op("DequantizeLinear", *sums, axis=0))
    convolution.node.replace_input_with(1, build.op("DequantizeLinear", *kernel, axis=0))
