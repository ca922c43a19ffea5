"""One weight's quantized tensors in the graph. However many places read it, each format is stored once."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from onnxpress.graph.edit import Builder
from onnxpress.graph.tensors import transposed
from onnxpress.quantization.blocks import BlockFormat
from onnxpress.quantization.channels import ChannelFormat
from onnxpress.quantization.grid import Encoded
from onnxpress.quantization.plan import Choice
from onnxpress.quantization.sites import Weight

Format = ChannelFormat | BlockFormat


@dataclass(frozen=True)
class Stored:
    codes: ir.Value
    scale: ir.Value
    zero: ir.Value | None


class Store:
    def __init__(self, build: Builder, weight: Weight, choice: Choice, format: Format) -> None:
        self.weight, self.choice, self.format = weight, choice, format
        self.matrix = weight.matrix
        self._build = build
        self._stored: dict[int, Stored] = {}

    def depth(self, channel_axis: int) -> int:
        """How many values a channel has."""
        return self.matrix.height if channel_axis else self.matrix.width

    def channels(self, channel_axis: int) -> int:
        return self.matrix.width if channel_axis else self.matrix.height

    def encoded(self, channel_axis: int) -> Encoded:
        rounded, name = self.choice.rounded, self.weight.name
        if isinstance(self.format, ChannelFormat):
            if rounded is not None:
                return self.format.adopt(rounded, channel_axis)
            return self.format.encode(self.matrix, channel_axis, name)
        if rounded is not None:
            return self.format.adopt(rounded)
        return self.format.encode(transposed(self.matrix) if channel_axis else self.matrix, name)

    def stored(self, channel_axis: int) -> Stored:
        if channel_axis not in self._stored:
            self.keep(channel_axis, self.encoded(channel_axis))
        return self._stored[channel_axis]

    def holds(self, channel_axis: int) -> bool:
        return channel_axis in self._stored

    def keep(self, channel_axis: int, encoded: Encoded) -> None:
        name = self.weight.name
        self._stored[channel_axis] = Stored(
            self._build.weight(f"{name}.codes", encoded.codes),
            self._build.weight(f"{name}.scale", encoded.scale),
            None if encoded.zero is None else self._build.weight(f"{name}.zero_point", encoded.zero),
        )
