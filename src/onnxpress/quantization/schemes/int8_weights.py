"""int8-weights: weights in eight bits, and float activations in the graph."""

from __future__ import annotations

import onnx_ir as ir

from onnxpress.quantization.channels import ChannelFormat
from onnxpress.quantization.decoding import as_type, dequantize
from onnxpress.quantization.plan import in_blocks
from onnxpress.quantization.schemes.blockwise import block_format, multiply_blocks
from onnxpress.quantization.schemes.scheme import Multiplication, Scheme
from onnxpress.quantization.settings import Settings
from onnxpress.quantization.sites import Weight
from onnxpress.quantization.store import Format


def _format(weight: Weight, settings: Settings) -> Format:
    if in_blocks(weight, "int8-weights", settings):
        return block_format(8, weight, settings)
    return ChannelFormat(settings.symmetric, settings.granularity == "tensor")


def _multiply(job: Multiplication) -> ir.Value:
    if not isinstance(job.store.format, ChannelFormat):
        return multiply_blocks(job, job.store.format)
    build, weight = job.build, job.store.stored(job.site.channel_axis)
    # Nothing may stand between DequantizeLinear and MatMul, or ONNX Runtime decodes the weight on every call.
    codes = weight.codes if job.site.channel_axis else build.op("Transpose", weight.codes, perm=[1, 0])
    values = dequantize(build, codes, weight.scale, weight.zero, axis=1)
    x = as_type(build, job.input, job.site.dtype, ir.DataType.FLOAT)
    result = build.op("MatMul", job.store.times_factors(build, x, job.site.channel_axis), values)
    return job.plus_bias(as_type(build, result, ir.DataType.FLOAT, job.site.dtype))


SCHEME = Scheme("int8-weights", ("block", "channel", "tensor"), _format, _multiply, balances_inputs=True)
