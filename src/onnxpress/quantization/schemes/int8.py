"""int8: weights and activations in eight bits, multiplied as integers."""

from __future__ import annotations

import onnx_ir as ir

from onnxpress.graph.edit import MICROSOFT
from onnxpress.quantization.activations import usual_activations
from onnxpress.quantization.channels import ChannelFormat
from onnxpress.quantization.decoding import as_type
from onnxpress.quantization.schemes.scheme import Multiplication, Scheme
from onnxpress.quantization.settings import Settings
from onnxpress.quantization.sites import Role, Weight

FLOAT = ir.DataType.FLOAT


def _format(weight: Weight, settings: Settings) -> ChannelFormat:
    return ChannelFormat(settings.symmetric, settings.granularity == "tensor", bounded_pairs=weight.has(Role.MATMUL))


def _multiply(job: Multiplication) -> ir.Value:
    build, dtype, weight = job.build, job.dtype, job.store.stored
    how = job.store.choice.activations or usual_activations(job.input)
    x = job.coder.quantize(build, as_type(build, job.input, dtype, FLOAT), how)
    # A weight keeps its orientation, so that a tied embedding table is stored once. Runtimes fold this at load.
    codes = weight.codes if job.store.channel_axis else build.op("Transpose", weight.codes, perm=[1, 0])

    if not job.target.runtime_operators:
        sums = build.cast(build.op("MatMulInteger", x.codes, codes, x.zero_point, weight.zero), FLOAT)
        result = build.op("Mul", build.op("Mul", sums, weight.scale), x.scale)
        return job.plus_bias(as_type(build, result, FLOAT, dtype))

    # The kernel applies a per-token scale after adding the bias, so the bias can be fused only with a static scale.
    takes_bias = isinstance(x.scale, float) and dtype == FLOAT
    result = build.op(
        f"{MICROSOFT}.MatMulIntegerToFloat",
        *(x.codes, codes, x.scale, weight.scale, x.zero_point, weight.zero, job.bias if takes_bias else None),
    )
    result.dtype = FLOAT
    return result if takes_bias else job.plus_bias(as_type(build, result, FLOAT, dtype))


INT8 = Scheme("int8", ("channel", "tensor"), _format, _multiply, quantizes_activations=True)
