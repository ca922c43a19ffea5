"""Lower attention over a whole padded batch at once."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxpress.graph.edit import MICROSOFT, Builder, attribute, integers, made_by, operand, sole_reader, weight_of
from onnxpress.graph.layers import preceding_bias
from onnxpress.graph.shapes import Shapes
from onnxpress.rewrites.attention_node import Attention
from onnxpress.rewrites.layouts import join_heads, split_heads
from onnxpress.targets import GPU, Target

# Low enough to hide a key, and high enough that adding another mask to it stays finite.
_HIDDEN_KEY = float(np.finfo(np.float32).min) / 4
# CUDA takes its CUTLASS kernel for a bias if the queries are a multiple of this. That kernel reads the bias in blocks
# along the keys, and fails unless they are a multiple too.
_CUTLASS_BLOCK = 8


def dense_attention(build: Builder, attention: Attention, target: Target, shapes: Shapes) -> ir.Value:
    given = attention  # `shapes` does not know the values that `ungrouped` adds
    attention, bias = ungrouped(build, attention), masking_bias(build, attention)
    # Without a mask MultiHeadAttention takes its flash path. With one, on a CPU, it is slower than plain operators.
    if not target.runtime_operators or (bias is not None and not target.on_gpu):
        return plain_attention(build, attention)
    if bias is not None and target == GPU and not _suits_cutlass(given, shapes):
        return plain_attention(build, attention)
    projected = projections(build, attention)
    inputs = cut_apart(build, projected.parts)
    if bias is not None:
        bias = _in_full(build, bias, given, shapes) if target == GPU else for_every_pair(build, bias, *inputs[:2])
    return projected.attend(build, inputs, bias)


def plain_attention(build: Builder, attention: Attention) -> ir.Value:
    attention = ungrouped(build, attention)
    return mixed(build, attention, *by_head(build, attention), masking_bias(build, attention))


def by_head(build: Builder, attention: Attention) -> tuple[ir.Value, ir.Value, ir.Value]:
    """Return the query, key and value as [batch, key heads, length, size]."""
    return (
        split_heads(build, attention.query, attention.key_heads, attention.size),
        split_heads(build, attention.key, attention.key_heads, attention.size),
        split_heads(build, attention.value, attention.key_heads, attention.value_size),
    )


def mixed(
    build: Builder, attention: Attention, query: ir.Value, key: ir.Value, value: ir.Value, bias: ir.Value | None
) -> ir.Value:
    """Build attention from standard operators. The inputs are split by head, and the result has its heads joined."""
    scores = build.op("Mul", build.op("MatMul", query, build.op("Transpose", key, perm=[0, 1, 3, 2])), attention.scale)
    weights = build.op("Softmax", scores if bias is None else build.op("Add", scores, bias), axis=-1)
    return join_heads(build, build.op("MatMul", weights, value), attention.key_heads * attention.value_size)


def masking_bias(build: Builder, attention: Attention) -> ir.Value | None:
    """The attention's bias, with padded keys masked out too."""
    if attention.real is None:
        return attention.bias
    keys = build.op("Unsqueeze", attention.real, [1, 2])
    return build.op("Where", keys, 0.0 if attention.bias is None else attention.bias, _HIDDEN_KEY)


def ungrouped(build: Builder, attention: Attention) -> Attention:
    """Return `attention` with its grouped keys and values repeated for each query head."""

    def repeated(value: ir.Value, size: int) -> ir.Value:
        split = build.op("Reshape", value, [0, 0, attention.key_heads, 1, size])
        return build.op("Reshape", build.op("Expand", split, [attention.group, 1]), [0, 0, attention.heads * size])

    if attention.group == 1:
        return attention
    key, value = repeated(attention.key, attention.size), repeated(attention.value, attention.value_size)
    return dataclasses.replace(attention, key=key, value=value, group=1)


def for_every_pair(build: Builder, bias: ir.Value, query: ir.Value, key: ir.Value) -> ir.Value:
    """Expand `bias` over the queries and the keys, because MultiHeadAttention does not broadcast it."""
    lengths = [build.sizes(value, 1) for value in (query, key)]
    return build.op("Expand", bias, build.op("Concat", *lengths, axis=0))


def _suits_cutlass(attention: Attention, shapes: Shapes) -> bool:
    """Whether CUDA's CUTLASS kernel is safe for every input: it is never chosen, or can always read the bias."""
    query, key = shapes.of(attention.query), shapes.of(attention.key)
    if query is None or key is None:
        return False
    never_taken = isinstance(query[1], int) and query[1] % _CUTLASS_BLOCK != 0
    always_fits = isinstance(key[1], int) and key[1] % _CUTLASS_BLOCK == 0
    return query[1] == key[1] or never_taken or always_fits


def _in_full(build: Builder, bias: ir.Value, attention: Attention, shapes: Shapes) -> ir.Value:
    """Expand `bias` to [batch, heads, queries, keys], because DirectML does not broadcast it."""

    def length(value: ir.Value, axis: int) -> ir.Value:
        dim = (shapes.of(value) or ())[axis]
        if isinstance(dim, int):
            return build.constant([dim])
        # Take lengths from a graph input, so that all layers build the same nodes and share one expanded bias.
        inputs = ((item, shapes.of(item) or ()) for item in build.model.graph.inputs)
        value, axis = next(((item, shape.index(dim)) for item, shape in inputs if dim in shape), (value, axis))
        return build.sizes(value, axis)

    batch, queries, keys = length(attention.query, 0), length(attention.query, 1), length(attention.key, 1)
    return build.op("Expand", bias, build.op("Concat", batch, [attention.heads], queries, keys, axis=0))


@dataclass(frozen=True)
class Columns:
    """A query, key or value, given as the range `start:stop` of the last axis of `source`, not yet sliced out."""

    source: ir.Value
    start: int
    stop: int
    width: int  # the number of columns in `source`

    def cut(self, build: Builder) -> ir.Value:
        is_whole = self.stop - self.start == self.width
        return self.source if is_whole else build.op("Slice", self.source, [self.start], [self.stop], [2])

    def row(self, build: Builder, row: ir.Value) -> ir.Value:
        """Return these columns for one row of the batch, as a batch of one."""
        one = build.op("Gather", self.source, build.op("Unsqueeze", row, [0]))
        return dataclasses.replace(self, source=one).cut(build)


def cut_apart(build: Builder, parts: Sequence[Columns]) -> list[ir.Value]:
    """Slice out each of `parts`, with a single Split if they cover all the columns of one value in order."""
    in_order = [0, *(part.stop for part in parts)] == [*(part.start for part in parts), parts[0].width]
    if not in_order or len({part.source for part in parts}) > 1:
        return [part.cut(build) for part in parts]
    widths = [part.stop - part.start for part in parts]
    return list(build.node("Split", parts[0].source, widths, outputs=len(parts), axis=2))


@dataclass(frozen=True)
class Projections:
    """The query, key and value without their biases, which MultiHeadAttention adds as it splits the heads."""

    attention: Attention
    parts: list[Columns]
    bias: ir.Value | None

    def attend(self, build: Builder, inputs: Sequence[ir.Value], bias: ir.Value | None) -> ir.Value:
        """Build MultiHeadAttention on `inputs`, the query, key and value. `bias` is added to the scores."""
        heads, scale = self.attention.heads, self.attention.scale
        return build.op(f"{MICROSOFT}.MultiHeadAttention", *inputs, self.bias, None, bias, num_heads=heads, scale=scale)

    def attend_to_all(self, build: Builder) -> ir.Value:
        inputs, bias = cut_apart(build, self.parts), self.attention.bias
        return self.attend(build, inputs, bias and for_every_pair(build, bias, *inputs[:2]))


def projections(build: Builder, attention: Attention) -> Projections:
    attention = ungrouped(build, attention)
    widths = [attention.heads * size for size in (attention.size, attention.size, attention.value_size)]
    parts, biases = [], []
    for value, width in zip((attention.query, attention.key, attention.value), widths, strict=True):
        source, start, total = value, 0, width
        split = made_by(value, "Split")
        sizes = integers(split, 1, "split") if split and attribute(split, "axis") in (-1, 2) else None
        if split and sizes and len({sole_reader(part) for part in split.outputs}) == 1:
            source, start, total = operand(split, 0), sum(sizes[: value.index()]), sum(sizes)
        unbiased, bias = preceding_bias(source)
        if bias is not None and weight_of(bias).size == total and unbiased.dtype == ir.DataType.FLOAT:
            source = unbiased
            biases.append(weight_of(bias).numpy()[start : start + width])
        else:
            biases.append(np.zeros(width, np.float32))
        parts.append(Columns(source, start, start + width, total))
    joint = np.concatenate(biases)
    return Projections(attention, parts, build.weight("attention.bias", joint) if joint.any() else None)
