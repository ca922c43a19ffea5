"""Add one weight's quantized tensors to the graph, once per channel axis however many nodes read the weight."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxpress.graph.edit import Builder
from onnxpress.graph.tensors import Converted, Scaled, transposed
from onnxpress.quantization.channels import ChannelFormat
from onnxpress.quantization.grid import Encoded, channels_and_depth
from onnxpress.quantization.plan import Choice, Format
from onnxpress.quantization.sites import Weight
from onnxpress.runtime.tensors import Array


@dataclass(frozen=True)
class Stored:
    codes: ir.Value
    scale: ir.Value
    zero: ir.Value | None


class Store:
    """A weight quantized along one channel axis. Its tensors are added to the graph when they are first used."""

    def __init__(
        self, build: Builder, weight: Weight, choice: Choice, format: Format, channel_axis: int, factors: Array | None
    ) -> None:
        self._build, self.weight, self.choice, self.format = build, weight, choice, format
        self.matrix, self.channel_axis = weight.matrix, channel_axis
        self.channels, self.depth = channels_and_depth(self.matrix, channel_axis)
        self.factors = factors  # the smoothing factors that the weight is divided by, and the input multiplied by

    @functools.cached_property
    def stored(self) -> Stored:
        name, encoded = self.weight.name, self._encoded()
        return Stored(
            self._build.weight(f"{name}.codes", encoded.codes),
            self._build.weight(f"{name}.scale", encoded.scale),
            None if encoded.zero is None else self._build.weight(f"{name}.zero_point", encoded.zero),
        )

    def times_factors(self, build: Builder, value: ir.Value, shape: Sequence[int] = ()) -> ir.Value:
        """Multiply a matmul's input or dequantized weights by the factors that `balancing` divided out, in fp32.

        The factors run along the last axis, unless they are given another `shape`.
        """
        if (factors := self._stored_factors) is None:
            return value
        return build.op("Mul", value, build.op("Reshape", factors, shape) if shape else factors)

    @functools.cached_property
    def _stored_factors(self) -> ir.Value | None:
        return None if self.factors is None else self._build.weight(f"{self.weight.name}.input_scale", self.factors)

    def _encoded(self) -> Encoded:
        rounded, name, matrix, axis = self.choice.rounded, self.weight.name, self.matrix, self.channel_axis
        if self.factors is not None:
            matrix = Scaled(Converted(matrix, ir.DataType.FLOAT), 1 / self.factors, 1 - axis)
        if isinstance(self.format, ChannelFormat):
            return self.format.adopt(rounded, axis) if rounded else self.format.encode(matrix, axis, name)
        return (
            self.format.adopt(rounded) if rounded else self.format.encode(transposed(matrix) if axis else matrix, name)
        )
