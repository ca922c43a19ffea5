"""Lower attention with both matmuls in int8, one sequence at a time. The softmax between them stays in float."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxpress.graph.control_flow import in_slices, joined
from onnxpress.graph.edit import MICROSOFT, Builder, attribute, has_one_use, made_by, operand, optional
from onnxpress.graph.layers import preceding_bias
from onnxpress.rewrites.attention_node import QUERY_ZERO, VALUE_STEPS, Attention, IntegerScales
from onnxpress.rewrites.lowering.dense_attention import Columns
from onnxpress.rewrites.lowering.sequences import Sequences
from onnxpress.runtime.tensors import Array

_INTEGER_MATMUL = f"{MICROSOFT}.MatMulIntegerToFloat"
_WEIGHT_SCALE, _BIAS = 3, 6  # input indices of MatMulIntegerToFloat
# The most queries to process at a time, or the scores of a long text would take quadratic memory.
_MOST_QUERIES = 384
_WHOLE_ROW = 2**30  # a QuantizeLinear block size that covers any row


def integer_attention(build: Builder, attention: Attention, sequences: Sequences | None) -> ir.Value:
    scales = attention.scales
    assert scales is not None
    parts = _quantized(build, attention, scales)
    slicers = [sequences.slicer(build, part, part is not parts[0]) if sequences else part.row for part in parts]
    sizes = (attention.size, attention.size, attention.value_size)

    def one_row(body: Builder, row: ir.Value) -> ir.Value:
        query, key, value = (
            body.op("Transpose", body.op("Reshape", slicer(body, row), [-1, attention.heads, size]), perm=[1, 0, 2])
            for slicer, size in zip(slicers, sizes, strict=True)
        )
        queries = body.cast(body.op("Clip", query, np.int8(0)), ir.DataType.UINT8)
        keys = body.op("Transpose", key, perm=[0, 2, 1])
        values = body.op("Clip", value, np.int8(-VALUE_STEPS), np.int8(VALUE_STEPS))
        mixed = _in_blocks(body, attention, scales, queries, keys, values)
        heads_last = body.op("Transpose", mixed, perm=[1, 0, 2])
        return body.op("Reshape", heads_last, [1, -1, attention.heads * attention.value_size])

    count = build.size(parts[0].source, 0) if sequences is None else sequences.count
    # The rounded probabilities do not quite sum to 1, which is harmless to values that are centred on 0.
    centres = build.weight("attention.value_centres", scales.centres[2])
    return build.op("Add", joined(build, count, one_row, axis=int(sequences is not None)), centres)


def _in_blocks(
    build: Builder, attention: Attention, scales: IntegerScales, queries: ir.Value, keys: ir.Value, values: ir.Value
) -> ir.Value:
    """Attend in blocks of queries. `queries` and `values` are [heads, length, size], `keys` [heads, size, length]."""
    query_steps, key_steps, value_steps = (steps.reshape(attention.heads, 1, -1) for steps in scales.steps)
    by_head = build.weight("attention.score_steps", (query_steps * key_steps)[..., :1] * np.float32(attention.scale))
    # The kernel applies per-column scales for free, but per-head scales would cost another pass.
    by_key = build.op("Expand", by_head, build.op("Shape", keys, start=2))
    by_channel = build.weight("attention.value_steps", value_steps)

    def attend(body: Builder, some: ir.Value) -> ir.Value:
        scores = body.op(_INTEGER_MATMUL, some, keys, 1.0, by_key, np.uint8(QUERY_ZERO))
        scores.dtype = ir.DataType.FLOAT
        shares = body.op("Softmax", scores, axis=-1)
        # With hundreds of keys most probabilities are below 1/255, so each query's largest sets its scale.
        steps = body.op("Mul", body.reduce("ReduceMax", shares, -1), 1 / 255)
        rounded = body.op("QuantizeLinear", shares, steps, axis=-1, block_size=_WHOLE_ROW)
        result = body.op(_INTEGER_MATMUL, rounded, values, steps, by_channel)
        result.dtype = ir.DataType.FLOAT
        return result

    if 0 < scales.length <= _MOST_QUERIES:
        return attend(build, queries)
    return in_slices(build, [queries], 1, _MOST_QUERIES, lambda body, some: [attend(body, some[0])])[0]


def _quantized(build: Builder, attention: Attention, scales: IntegerScales) -> list[Columns]:
    """Quantize the query, key and value to int8. If one matmul made all three, quantize before they are split."""
    inputs = (attention.query, attention.key, attention.value)
    factors = [1 / steps for steps in scales.steps]
    zeros = (QUERY_ZERO, 0, 0)
    offsets = [zero - centres * own for zero, centres, own in zip(zeros, scales.centres, factors, strict=True)]

    def quantize(value: ir.Value, factors: Array, offsets: Array) -> ir.Value:
        return build.op("QuantizeLinear", _rescaled(build, value, factors, offsets), 1.0, np.int8(0))

    split = made_by(attention.query, "Split")
    is_one = split and tuple(split.outputs) == inputs and attribute(split, "axis") in (-1, 2)
    if split and is_one and all(len(value.uses()) == 1 for value in inputs):
        source = quantize(operand(split, 0), np.concatenate(factors), np.concatenate(offsets))
        ends = np.cumsum([0, *map(len, factors)]).tolist()
        return [Columns(source, ends[index], ends[index + 1], ends[-1]) for index in range(3)]
    parts = zip(inputs, factors, offsets, strict=True)
    return [Columns(quantize(value, own, shift), 0, len(own), len(own)) for value, own, shift in parts]


def _rescaled(build: Builder, value: ir.Value, factors: Array, offsets: Array) -> ir.Value:
    """Build `value * factors + offsets`, folded into the integer matmul that produces `value` if there is one."""
    times, plus = build.weight("attention.factors", factors), build.weight("attention.offsets", offsets)
    unbiased, bias = preceding_bias(value)
    kernel = made_by(unbiased, _INTEGER_MATMUL)
    own = optional(kernel, _BIAS) if kernel else None
    is_private = has_one_use(value) and has_one_use(unbiased)
    if kernel is None or not is_private or (own and bias):
        return build.op("Add", build.op("Mul", value, times), plus)
    # Runtimes fold this arithmetic on constants as they load the file.
    kernel.replace_input_with(_WEIGHT_SCALE, build.op("Mul", operand(kernel, _WEIGHT_SCALE), times))
    if own is not None:
        kernel.replace_input_with(_BIAS, build.op("Add", build.op("Mul", own, times), plus))
        return unbiased
    return build.op("Add", unbiased, plus if bias is None else build.op("Add", build.op("Mul", bias, times), plus))
