"""Dequantize with standard operators: some rows of an embedding table, or a whole weight."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxpress.graph.edit import Builder
from onnxpress.quantization.blocks import BlockFormat
from onnxpress.quantization.channels import ChannelFormat
from onnxpress.quantization.store import Store

_BYTES = np.arange(256)
_NIBBLES = np.stack([_BYTES & 15, _BYTES >> 4], axis=1).astype(np.float32)


def as_type(build: Builder, value: ir.Value, have: ir.DataType, want: ir.DataType) -> ir.Value:
    return value if have == want else build.cast(value, want)


def dequantize(build: Builder, codes: ir.Value, scale: ir.Value, zero: ir.Value | None, axis: int) -> ir.Value:
    """Build a DequantizeLinear with per-channel scales along `axis`, or with one scale."""

    def local(value: ir.Value | None) -> ir.Value | None:
        # ONNX Runtime fails to load if it fuses this node with a MatMul while its inputs belong to an outer graph.
        # It folds a Reshape first, which leaves them in the subgraph.
        if value is None or value.const_value is None or build.graph is build.model.graph:
            return value
        return build.op("Reshape", value, value.const_value.shape.numpy())

    return build.op("DequantizeLinear", local(codes), local(scale), local(zero), axis=axis)


def decode_rows(build: Builder, store: Store, ids: ir.Value | None) -> ir.Value:
    """Dequantize the channels `ids`, or all if None, to fp32, with each channel's values along the last axis."""
    stored, format = store.stored, store.format

    def rows(value: ir.Value) -> ir.Value:
        return value if ids is None else build.op("Gather", value, ids)

    if isinstance(format, ChannelFormat):

        def column(value: ir.Value) -> ir.Value:
            return value if format.per_tensor else rows(build.op("Unsqueeze", value, [1]))

        codes = build.op("Transpose", stored.codes, perm=[1, 0]) if store.channel_axis else stored.codes
        steps = build.cast(rows(codes), ir.DataType.FLOAT)
        if stored.zero is not None:
            steps = build.op("Sub", steps, build.cast(column(stored.zero), ir.DataType.FLOAT))
        return store.times_factors(build, build.op("Mul", steps, column(stored.scale)))

    # GatherBlockQuantized would do this in one node, but older runtimes and the browser's default build lack it.
    depth, count = store.depth, format.block_count(store.depth)
    leading = [store.channels] if ids is None else build.op("Shape", ids)

    def shaped(value: ir.Value, *trailing: int) -> ir.Value:
        return build.op("Reshape", value, build.op("Concat", leading, trailing, axis=0))

    steps = shaped(_unpack(build, rows(stored.codes), format), count, format.size)
    if stored.zero is None:
        steps = build.op("Sub", steps, float(format.middle))
    else:
        padded = count + count % 2 if format.bits == 4 else count
        zero = shaped(_unpack(build, rows(stored.zero), format), padded, 1)
        steps = build.op("Sub", steps, build.op("Slice", zero, [0], [count], [-2]))
    scale = as_type(build, rows(stored.scale), format.scale_dtype, ir.DataType.FLOAT)
    values = shaped(build.op("Mul", steps, build.op("Unsqueeze", scale, [-1])), count * format.size)
    values = values if count * format.size == depth else build.op("Slice", values, [0], [depth], [-1])
    return store.times_factors(build, values)


def _unpack(build: Builder, packed: ir.Value, format: BlockFormat) -> ir.Value:
    if format.bits == 8:
        return build.cast(packed, ir.DataType.FLOAT)
    return build.op("Gather", _NIBBLES, build.cast(packed, ir.DataType.INT32))


def decode_whole(build: Builder, store: Store, at_load: bool) -> ir.Value:
    """Dequantize a whole weight to fp32, in its original shape.

    With `at_load`, use Cast and Mul, which ONNX Runtime folds once as it loads. DequantizeLinear runs on every call.
    """
    stored, channel_axis, dims = store.stored, store.channel_axis, store.matrix.dims
    if isinstance(store.format, BlockFormat):
        values = decode_rows(build, store, None)
        values = build.op("Transpose", values, perm=[1, 0]) if channel_axis else values
        dims = (store.matrix.height, store.matrix.width)
    elif at_load:
        shape = [1, -1] if channel_axis else [-1, *[1] * (len(dims) - 1)]
        values = build.cast(stored.codes, ir.DataType.FLOAT)
        if stored.zero is not None:
            values = build.op("Sub", values, build.cast(build.op("Reshape", stored.zero, shape), ir.DataType.FLOAT))
        values = build.op("Mul", values, build.op("Reshape", stored.scale, shape))
    else:
        values = dequantize(build, stored.codes, stored.scale, stored.zero, channel_axis)
    if isinstance(store.format, ChannelFormat):
        values = store.times_factors(build, values, [-1, 1] if channel_axis else dims[1:])
    whole = store.weight.tensor.dims
    return values if dims == whole else build.op("Reshape", values, whole)
