"""int8-weights: weights in eight bits, and float activations in the graph."""

from __future__ import annotations

import onnx_ir as ir

from onnxpress.quantization.channels import ChannelFormat
from onnxpress.quantization.decoding import as_type, dequantize
from onnxpress.quantization.schemes.blockwise import block_format, multiply_blocks
from onnxpress.quantization.schemes.scheme import Multiplication, Scheme
from onnxpress.quantization.settings import Settings
from onnxpress.quantization.sites import Role, Weight
from onnxpress.quantization.store import Format


def _format(weight: Weight, settings: Settings) -> Format:
    # A GPU would decode a whole weight on every call, unless MatMulNBits reads it.
    for_gpu = settings.target.on_gpu and settings.asked_granularity is None and weight.has(Role.PRODUCT)
    if (settings.asked_granularity == "block" or for_gpu) and not weight.has(Role.DECODED):
        return block_format(8, weight, settings)
    return ChannelFormat(settings.symmetric, settings.granularity == "tensor")


def _multiply(job: Multiplication) -> ir.Value:
    if not isinstance(job.store.format, ChannelFormat):
        return multiply_blocks(job, job.store.format)
    build, weight = job.build, job.store.stored(job.site.channel_axis)
    # Nothing may stand between DequantizeLinear and MatMul, or ONNX Runtime decodes the weight on every call.
    codes = weight.codes if job.site.channel_axis else build.op("Transpose", weight.codes, perm=[1, 0])
    values = dequantize(build, codes, weight.scale, weight.zero, axis=1)
    result = build.op("MatMul", as_type(build, job.input, job.site.dtype, ir.DataType.FLOAT), values)
    return job.plus_bias(as_type(build, result, ir.DataType.FLOAT, job.site.dtype))


SCHEME = Scheme("int8-weights", ("channel", "tensor", "block"), _format, _multiply)
