"""Add one weight's quantized tensors to the graph, once per channel axis however many nodes read the weight."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace

import onnx_ir as ir

from onnxpress.graph.edit import Builder
from onnxpress.graph.tensors import Converted, Scaled, transposed
from onnxpress.quantization.balancing import input_factors
from onnxpress.quantization.blocks import BlockFormat
from onnxpress.quantization.channels import ChannelFormat
from onnxpress.quantization.grid import Encoded
from onnxpress.quantization.plan import Choice, Format
from onnxpress.quantization.sites import Weight
from onnxpress.runtime.tensors import Array


@dataclass(frozen=True)
class Stored:
    codes: ir.Value
    scale: ir.Value
    zero: ir.Value | None


class Store:
    def __init__(self, build: Builder, weight: Weight, choice: Choice, format: Format, balance: bool) -> None:
        self.weight, self.choice = weight, choice
        self.matrix = weight.matrix
        self._build = build
        self._stored: dict[int, Stored] = {}
        axes = {site.channel_axis for site in weight.sites} if balance else ()
        self.factors: dict[int, Array] = {  # by channel axis: the smoothing factors to multiply the input by
            axis: factors for axis in axes if (factors := input_factors(self.matrix, axis)) is not None
        }
        self._stored_factors: dict[int, ir.Value] = {}
        if self.factors and isinstance(format, BlockFormat):  # the factors could take an input out of fp16's range
            format = replace(format, scale_dtype=ir.DataType.FLOAT)
        self.format = format

    def depth(self, channel_axis: int) -> int:
        """Return the number of values in one output channel."""
        return self.matrix.height if channel_axis else self.matrix.width

    def channels(self, channel_axis: int) -> int:
        return self.matrix.width if channel_axis else self.matrix.height

    def _encoded(self, channel_axis: int) -> Encoded:
        rounded, name, matrix = self.choice.rounded, self.weight.name, self.matrix
        if channel_axis in self.factors:
            matrix = Scaled(Converted(matrix, ir.DataType.FLOAT), 1 / self.factors[channel_axis], 1 - channel_axis)
        if isinstance(self.format, ChannelFormat):
            if rounded is not None:
                return self.format.adopt(rounded, channel_axis)
            return self.format.encode(matrix, channel_axis, name)
        if rounded is not None:
            return self.format.adopt(rounded)
        return self.format.encode(transposed(matrix) if channel_axis else matrix, name)

    def stored(self, channel_axis: int) -> Stored:
        if channel_axis not in self._stored:
            name, encoded = self.weight.name, self._encoded(channel_axis)
            self._stored[channel_axis] = Stored(
                self._build.weight(f"{name}.codes", encoded.codes),
                self._build.weight(f"{name}.scale", encoded.scale),
                None if encoded.zero is None else self._build.weight(f"{name}.zero_point", encoded.zero),
            )
        return self._stored[channel_axis]

    def times_factors(self, build: Builder, value: ir.Value, channel_axis: int, shape: Sequence[int] = ()) -> ir.Value:
        """Multiply a matmul's input or dequantized weights by the factors that `balancing` divided out, in fp32.

        The factors run along the last axis, unless they are given another `shape`.
        """
        if channel_axis not in self.factors:
            return value
        if channel_axis not in self._stored_factors:
            name = f"{self.weight.name}.input_scale"
            self._stored_factors[channel_axis] = self._build.weight(name, self.factors[channel_axis])
        factors = self._stored_factors[channel_axis]
        return build.op("Mul", value, build.op("Reshape", factors, shape) if shape else factors)
