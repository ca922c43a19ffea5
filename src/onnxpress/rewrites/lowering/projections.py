"""See through the Split and the bias that lie between one merged product and attention."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxpress.graph.edit import Builder, attribute, integers, made_by, operand, sole_reader, weight_of
from onnxpress.graph.linear_layers import preceding_bias
from onnxpress.rewrites.attention_node import Attention


@dataclass(frozen=True)
class Columns:
    """Columns `start` to `stop` of `source`."""

    source: ir.Value
    start: int
    stop: int
    width: int  # of the whole source

    def cut(self, build: Builder) -> ir.Value:
        is_whole = self.stop - self.start == self.width
        return self.source if is_whole else build.op("Slice", self.source, [self.start], [self.stop], [2])


def fill_one_source(query: Columns, key: Columns, value: Columns) -> bool:
    in_order = (0, query.stop, key.stop, value.stop) == (query.start, key.start, value.start, value.width)
    return in_order and query.source is key.source is value.source


def projections(build: Builder, attention: Attention) -> tuple[list[Columns], ir.Value | None]:
    """The query, key and value without their biases, and those biases as MultiHeadAttention takes them."""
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
    return parts, build.weight("attention.bias", joint) if joint.any() else None
