"""The weight-only schemes, int8-weights and int4, whose activations stay in float in the graph."""

from __future__ import annotations

import functools

import onnx_ir as ir

from onnxpress.graph.edit import MICROSOFT
from onnxpress.quantization.blocks import BlockFormat
from onnxpress.quantization.channels import ChannelFormat
from onnxpress.quantization.decoding import as_type, decode_rows, dequantize
from onnxpress.quantization.plan import Format, in_blocks
from onnxpress.quantization.schemes.scheme import Multiplication, Scheme
from onnxpress.quantization.settings import DEFAULT_BLOCK_SIZE, Settings
from onnxpress.quantization.sites import Role, Weight

BLOCKED_DEQUANTIZE_OPSET = 21
_FLOAT_ACTIVATIONS, _INT8_ACTIVATIONS = 0, 4  # MatMulNBits' accuracy levels


def block_format(bits: int, weight: Weight, settings: Settings) -> BlockFormat:
    half = settings.precision.half or all(site.dtype == ir.DataType.FLOAT16 for site in weight.sites)
    # Gather cannot read four-bit types, so a tied embedding table stays in bytes.
    only_multiplied = all(site.role is Role.MATMUL for site in weight.sites)
    return BlockFormat(
        bits,
        settings.block_size or DEFAULT_BLOCK_SIZE,
        settings.symmetric,
        ir.DataType.FLOAT16 if half else ir.DataType.FLOAT,
        for_dequantize=only_multiplied and not settings.target.runtime_operators,
    )


def multiply_blocks(job: Multiplication, format: BlockFormat) -> ir.Value:
    build, store, dtype = job.build, job.store, format.scale_dtype
    if not job.target.runtime_operators and build.graph is not build.model.graph:
        dtype = ir.DataType.FLOAT  # in a subgraph, ONNX Runtime fuses the fp16 form into a node that returns zeros
    x = as_type(build, job.input, job.dtype, dtype)
    if job.target.runtime_operators:
        weight = store.stored
        result = build.op(
            f"{MICROSOFT}.MatMulNBits",
            *(store.times_factors(build, x), weight.codes, weight.scale, weight.zero),
            K=store.depth,
            N=store.channels,
            bits=format.bits,
            block_size=format.size,
            accuracy_level=_FLOAT_ACTIVATIONS if job.exact_input else _INT8_ACTIVATIONS,
        )
    elif format.for_dequantize:
        result = _standard_matmul(job, format, store.times_factors(build, x), dtype)
    else:
        values = build.op("Transpose", decode_rows(build, store, None), perm=[1, 0])
        result = build.op("MatMul", x, as_type(build, values, ir.DataType.FLOAT, dtype))
    return job.plus_bias(as_type(build, result, dtype, job.dtype))


def _standard_matmul(job: Multiplication, format: BlockFormat, x: ir.Value, dtype: ir.DataType) -> ir.Value:
    """Build a blocked DequantizeLinear and a MatMul, with the quantized values in ONNX's own 4-bit or 8-bit types."""
    build, weight, depth = job.build, job.store.stored, job.store.depth
    scale = as_type(build, weight.scale, format.scale_dtype, dtype)
    if padding := format.block_count(depth) * format.size - depth:
        x = build.op("Pad", x, [0, padding], None, [-1])
    if job.exact_input:  # ONNX Runtime would fuse a DequantizeLinear next to the MatMul into a kernel that rounds x
        values = build.op("DequantizeLinear", weight.codes, scale, weight.zero, axis=1, block_size=format.size)
        return build.op("MatMul", x, build.op("Transpose", values, perm=[1, 0]))
    parts = [build.op("Transpose", part, perm=[1, 0]) for part in (weight.codes, scale, weight.zero) if part]
    return build.op("MatMul", x, build.op("DequantizeLinear", *parts, axis=0, block_size=format.size))


def _int8_format(weight: Weight, settings: Settings) -> Format:
    if in_blocks(weight, "int8-weights", settings):
        return block_format(8, weight, settings)
    return ChannelFormat(settings.symmetric, settings.granularity == "tensor")


def _multiply(job: Multiplication) -> ir.Value:
    if not isinstance(job.store.format, ChannelFormat):
        return multiply_blocks(job, job.store.format)
    build, weight = job.build, job.store.stored
    # Nothing may stand between DequantizeLinear and MatMul, or ONNX Runtime decodes the weight on every call.
    codes = weight.codes if job.store.channel_axis else build.op("Transpose", weight.codes, perm=[1, 0])
    values = dequantize(build, codes, weight.scale, weight.zero, axis=1)
    x = as_type(build, job.input, job.dtype, ir.DataType.FLOAT)
    result = build.op("MatMul", job.store.times_factors(build, x), values)
    return job.plus_bias(as_type(build, result, ir.DataType.FLOAT, job.dtype))


INT8_WEIGHTS = Scheme(
    "int8-weights", ("block", "channel", "tensor"), _int8_format, _multiply, balances_inputs=True, exact_input=True
)


INT4 = Scheme("int4", ("block",), functools.partial(block_format, 4), _multiply, bits=4)
