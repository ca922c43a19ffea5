"""Cut a block down to some of its heads or neurons."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import numpy as np
import onnx_ir as ir

from onnxpress.compression.pruning.blocks import Block, channel_sources, find_blocks, offset_of
from onnxpress.compression.pruning.ranking import Ranking, Size
from onnxpress.graph.edit import (
    ROTARY,
    Builder,
    attribute,
    kind,
    operand,
    replace,
    sort_and_prune,
    stored_tensor,
    weight_of,
)
from onnxpress.graph.layers import add_linear, linear_behind
from onnxpress.graph.shapes import Shapes
from onnxpress.rewrites.attention_node import Attention
from onnxpress.runtime.tensors import Array

FLOAT = ir.DataType.FLOAT


@dataclasses.dataclass(frozen=True)
class Cut:
    """The values that refitting needs from one block of the pruned graph."""

    output: ir.Value  # of the output projection, not refitted yet; a constant bias if the whole block was removed
    result: ir.Value  # the output with the skip connection added


def cut(graph: ir.Model, rankings: Sequence[Ranking], sizes: Sequence[Size]) -> tuple[ir.Model, list[Cut]]:
    pruned = graph.clone()
    cutter, cuts = _Cutter(pruned), []
    # Cut the last block first, so that each block still reads the original values, whose shapes are known.
    for block, ranking, size in reversed(list(zip(find_blocks(pruned), rankings, sizes, strict=True))):
        result, output = block.result, cutter.cut(block, ranking, size)
        cuts.append(Cut(output, output if block.skip is None else result))
    sort_and_prune(pruned)
    for weight, name in cutter.names.items():  # so that --exclude and the report find the names that users know
        if weight.is_initializer() and name not in pruned.graph.initializers:
            weight.name = name
    return pruned, cuts[::-1]


class _Cutter:
    """Builds each narrower value beside the original one, which is removed as dead code afterwards."""

    def __init__(self, model: ir.Model) -> None:
        self._build, self._shapes = Builder(model), Shapes(model)
        self._made: dict[tuple[ir.Value, bytes], ir.Value] = {}
        self.names: dict[ir.Value, str] = {}  # the names that the new weights get once the old ones are removed

    def cut(self, block: Block, ranking: Ranking, size: Size) -> ir.Value:
        projection, units = block.output_projection, np.array(sorted(ranking.order[: size.units]), np.int64)
        weights, bias = weight_of(projection.weight).read(), projection.bias_values
        output = self._weight(f"{block.name}.bias", np.zeros(weights.shape[1], np.float32) if bias is None else bias)
        if size.units:
            rows = weights[_channels(units, block.width // block.units)]
            if block.attention and ranking.values and size.value_size < block.attention.value_size:
                rows = _by_head(rows.T, ranking.values.up[units, :, : size.value_size].numpy()).T
            if block.attention:
                hidden = self._attention(block.attention, ranking, size, units)
            else:
                hidden = self._some(projection.input, units)
            output = add_linear(self._build, hidden, self._weight(block.name, rows), output)
        output.dtype = FLOAT
        replace(projection.output, output)
        return output

    def _attention(self, attention: Attention, ranking: Ranking, size: Size, units: Array) -> ir.Value:
        heads = _channels(units, attention.group)
        query = self._some(attention.query, _channels(heads, attention.size), attention.size)
        key = self._some(attention.key, _channels(units, attention.size), attention.size)
        value = self._some(attention.value, _channels(units, attention.value_size), attention.value_size)
        if ranking.values and size.value_size < attention.value_size:
            _map_heads(value, ranking.values.down[units, :, : size.value_size].numpy())
        bias = attention.bias
        if bias is not None and (self._shapes.of(bias) or (1, 1))[1] != 1 and len(heads) < attention.heads:
            bias = self._build.op("Gather", bias, heads, axis=1)
        smaller = dataclasses.replace(attention, heads=len(heads), value_size=size.value_size)
        return dataclasses.replace(smaller, query=query, key=key, value=value, bias=bias).add_to(self._build)

    def _some(self, value: ir.Value, indices: Array, head_size: int = 0, axis: int = -1) -> ir.Value:
        """Return `value` with only `indices` along `axis`: its channels, or its heads while it is split by head."""
        key = (value, indices.tobytes())
        if key not in self._made or head_size:  # never shared: keys and values may be one tensor, and V is edited
            self._made[key] = self._narrowed(value, indices, head_size, axis)
            self._made[key].type = value.type
        return self._made[key]

    def _narrowed(self, value: ir.Value, indices: Array, head_size: int, axis: int) -> ir.Value:
        if stored_tensor(value) is not None:
            return self._weight(value.name or "", weight_of(value).numpy().take(indices, axis))
        node, sources = value.producer(), channel_sources(value, axis, self._shapes, bool(head_size))
        assert node is not None
        if sources is None:  # the matmul
            return self._build.op("MatMul", operand(node, 0), self._some(operand(node, 1), indices, head_size))
        if axis == -1 and (offset := offset_of(value)) is not None:
            return self._some(operand(node, 0), indices + offset, head_size)
        if kind(node) == "Reshape":
            inner = _channels(indices, head_size) if axis == -2 else indices[::head_size] // head_size
            shape = [0, 0, len(indices), head_size] if axis == -2 else [0, 0, len(indices)]
            return self._build.op("Reshape", self._some(operand(node, 0), inner, head_size, sources[0]), shape)
        inputs = [
            self._some(item, indices, head_size, axis) if item is not None and index in sources else item
            for index, item in enumerate(node.inputs)
        ]
        attributes = {name: attribute(node, name) for name in node.attributes}
        if kind(node) == ROTARY:
            attributes["heads"] = len(indices) // head_size
        return self._build.op(kind(node), *inputs, **attributes)

    def _weight(self, name: str, values: Array) -> ir.Value:
        weight = self._build.weight(name, np.ascontiguousarray(values))
        self.names[weight] = name
        return weight


def set_values(weight: ir.Value, values: Array) -> None:
    weight.const_value, weight.shape = ir.Tensor(np.ascontiguousarray(values)), ir.Shape(values.shape)


def _map_heads(value: ir.Value, maps: Array) -> None:
    """Fold one linear map for each head into the weight and bias of the linear layer that produces `value`."""
    linear = linear_behind(value)
    assert linear is not None
    for weight in filter(None, (linear.weight, linear.bias)):
        set_values(weight, _by_head(weight_of(weight).numpy(), maps))


def _by_head(values: Array, maps: Array) -> Array:
    """Multiply the last axis of `values`, viewed as [heads, size], by `maps`, which is [heads, size, new size]."""
    split = values.reshape(-1, *maps.shape[:2]).swapaxes(0, 1)
    mapped: Array = (split @ maps).swapaxes(0, 1).reshape(*values.shape[:-1], -1)
    return mapped


def _channels(units: Array, width: int) -> Array:
    channels: Array = (units[:, None] * width + np.arange(width)).ravel()
    return channels
