"""Find the attention and feed-forward blocks of a graph, by its structure alone."""

from __future__ import annotations

from dataclasses import dataclass

import onnx_ir as ir

from onnxpress.graph.edit import (
    ATTENTION,
    ELEMENTWISE,
    LAST_AXIS_NORMS,
    ROTARY,
    attribute,
    integers,
    kind,
    made_by,
    operand,
    other_operand,
    plain_slice,
    sole_reader,
    stored_tensor,
    weight_of,
)
from onnxpress.graph.extract import upstream
from onnxpress.graph.layers import Linear, linear_at, linear_behind
from onnxpress.graph.shapes import Shapes
from onnxpress.rewrites.attention_node import Attention, attention_at
from onnxpress.rewrites.axes import sources_of


@dataclass(frozen=True)
class Block:
    """Linear layers, something that treats their channels or heads apart, and a last linear layer that mixes those."""

    input_projections: tuple[Linear, ...]  # one for each use: a fused layer may be there three times
    output_projection: Linear
    attention: Attention | None
    skip: ir.Value | None  # what the block's result is added to

    @property
    def name(self) -> str:
        return self.output_projection.weight.name or ""

    @property
    def width(self) -> int:
        return weight_of(self.output_projection.weight).height

    @property
    def units(self) -> int:
        """What can be removed one by one: neurons, or key heads with the query heads that share them."""
        return self.attention.key_heads if self.attention else self.width

    @property
    def result(self) -> ir.Value:
        """With the skip connection added."""
        return (
            self.output_projection.output
            if self.skip is None
            else self.output_projection.output.consumers()[0].outputs[0]
        )


def find_blocks(model: ir.Model) -> list[Block]:
    """In the order in which their results are ready."""
    shapes, places = Shapes(model), {node: place for place, node in enumerate(model.graph)}
    found = [block for node in model.graph if (last := _own_linear(node)) and (block := _block(last, shapes))]
    # One block's last layer may be the next one's first, as in a plain MLP. Only one of the two can rewrite it.
    blocks: list[Block] = []
    for block in found:
        if not any(first.node is other.output_projection.node for first in block.input_projections for other in blocks):
            blocks.append(block)
    return sorted(blocks, key=lambda block: places[block.result.producer() or block.output_projection.node])


def _own_linear(node: ir.Node | None) -> Linear | None:
    """Layers that share a weight, as ALBERT's do, would each need a copy of it."""
    linear = linear_at(node)
    is_own = linear and sole_reader(linear.weight) and weight_of(linear.weight).dtype == ir.DataType.FLOAT
    return linear if is_own else None


def _block(last: Linear, shapes: Shapes) -> Block | None:
    node = made_by(last.input, ATTENTION)
    attention = attention_at(node) if node else None
    inputs = (attention.query, attention.key, attention.value) if attention else (last.input,)
    firsts = [_linears_behind(value, -1, shapes, by_head=attention is not None) for value in inputs]
    if not sole_reader(last.input) or not all(firsts):
        return None
    add = sole_reader(last.output, "Add")
    skip = other_operand(add, last.output) if add else None
    is_skip = skip is not None and skip is not last.output and shapes.of(skip) == shapes.of(last.output) is not None
    return Block(
        tuple(linear for own in firsts for linear in (own or {}).values()), last, attention, skip if is_skip else None
    )


def _linears_behind(
    value: ir.Value, axis: int, shapes: Shapes, by_head: bool
) -> dict[tuple[ir.Node, int], Linear] | None:
    """The linear layers whose columns `axis` of `value` comes from. None if anything mixes those on the way."""
    if stored_tensor(value) is not None:
        return {}
    if (node := value.producer()) is None or (sources := channel_sources(value, axis, shapes, by_head)) is None:
        linear = _own_linear(node) if axis == -1 else None
        return {(linear.node, 0): linear} if linear else None
    found = [_linears_behind(operand(node, index), place, shapes, by_head) for index, place in sources.items()]
    if None in found:
        return None
    # What is broadcast over the neurons must not come from them, as their mean does.
    broadcast = [item for index, item in enumerate(node.inputs) if item and index not in sources and not by_head]
    if upstream(broadcast) & {linear.output for own in found for linear in (own or {}).values()}:
        return None
    # x * sigmoid(x) reaches one layer twice, whereas the two halves of a fused gate are two uses of it.
    start = offset_of(value) or 0
    return {(source, start + offset): linear for own in found for (source, offset), linear in (own or {}).items()}


def channel_sources(value: ir.Value, axis: int, shapes: Shapes, by_head: bool) -> dict[int, int] | None:
    """By input of its node, the axis that `axis` of `value` comes from. Axes count from the end.

    The channels are the last axis, or, while they are split by head, the heads are the one before.
    """
    node, shape = value.producer(), shapes.of(value)
    if node is None or shape is None:
        return None
    if axis == -1 and offset_of(value) is not None:
        return {0: -1}
    if axis == -1 and kind(node) == "Gather" and attribute(node, "axis", 0) == 1 and len(shape) == 3:  # some tokens
        return {0: -1}
    if by_head and kind(node) == ROTARY:
        return {0: -1}
    if by_head and kind(node) == "Reshape":
        source = shapes.of(node.inputs[0]) or ()
        is_about_heads = source[:2] == shape[:2] and (len(source), len(shape), axis) in ((3, 4, -2), (4, 3, -1))
        return {0: -3 - axis} if is_about_heads else None
    if kind(node) not in ELEMENTWISE | LAST_AXIS_NORMS:
        return None
    sources = sources_of(node, len(shape) + axis, shapes)
    return None if sources is None else dict.fromkeys(sources, axis)


def offset_of(value: ir.Value) -> int | None:
    """Where `value` starts among the columns of the wider value that it was split or sliced from."""
    node = value.producer()
    if node is not None and kind(node) == "Split" and attribute(node, "axis", 0) in (-1, 2):
        sizes = integers(node, 1, "split")
        return sum(sizes[: value.index()]) if sizes else None
    cut = plain_slice(node)
    return cut[1].start if cut and cut[0] in (-1, 2) and cut[1].start >= 0 else None


def is_plain_linear(value: ir.Value) -> bool:
    """Whether `value` is some of a linear layer's columns and no more, so that any linear map of it is one too."""
    node = value.producer()
    source = operand(node, 0) if node and offset_of(value) is not None else value
    return linear_behind(source) is not None
