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
from onnxpress.graph.layers import Linear, linear_behind, own_linear_at
from onnxpress.graph.shapes import Shapes
from onnxpress.rewrites.attention_node import Attention, attention_at
from onnxpress.rewrites.axes import sources_of


@dataclass(frozen=True)
class Block:
    """An attention or feed-forward block: input projections, per-head or per-neuron work, and an output projection."""

    input_projections: tuple[Linear, ...]  # one for each use, so a merged QKV layer appears three times
    output_projection: Linear
    attention: Attention | None
    skip: ir.Value | None  # the residual that the block's output is added to

    @property
    def name(self) -> str:
        return self.output_projection.weight.name or ""

    @property
    def width(self) -> int:
        return weight_of(self.output_projection.weight).height

    @property
    def units(self) -> int:
        """The number of prunable units: neurons, or key heads together with the query heads that share them."""
        return self.attention.key_heads if self.attention else self.width

    @property
    def result(self) -> ir.Value:
        """The block's output after the skip connection, if there is one."""
        output = self.output_projection.output
        return output if self.skip is None else output.consumers()[0].outputs[0]


def find_blocks(model: ir.Model) -> list[Block]:
    """Return the graph's prunable blocks, in the order in which their results are computed."""
    shapes, places = Shapes(model), {node: place for place, node in enumerate(model.graph)}
    found = [block for node in model.graph if (linear := own_linear_at(node)) and (block := _block(linear, shapes))]
    # One block's output projection may be the next one's input projection, as in an MLP. Only one can prune it.
    blocks: list[Block] = []
    for block in found:
        if not any(own.node is other.output_projection.node for own in block.input_projections for other in blocks):
            blocks.append(block)
    return sorted(blocks, key=lambda block: places[block.result.producer() or block.output_projection.node])


def _block(projection: Linear, shapes: Shapes) -> Block | None:
    """Return the block whose output projection is `projection`, if there is one."""
    node, output = made_by(projection.input, ATTENTION), projection.output
    attention = attention_at(node) if node else None
    inputs = (attention.query, attention.key, attention.value) if attention else (projection.input,)
    found = [_linears_behind(value, -1, shapes, by_head=attention is not None) for value in inputs]
    if not sole_reader(projection.input) or not all(found):
        return None
    add = sole_reader(output, "Add")
    skip = other_operand(add, output) if add else None
    is_skip = skip is not None and skip is not output and shapes.of(skip) == shapes.of(output) is not None
    input_projections = tuple(linear for own in found for linear in (own or {}).values())
    return Block(input_projections, projection, attention, skip if is_skip else None)


def _linears_behind(
    value: ir.Value, axis: int, shapes: Shapes, by_head: bool
) -> dict[tuple[ir.Node, int], Linear] | None:
    """Return the linear layers whose columns feed `axis` of `value`, or None if a node between mixes the columns."""
    if stored_tensor(value) is not None:
        return {}
    if (node := value.producer()) is None or (sources := channel_sources(value, axis, shapes, by_head)) is None:
        linear = own_linear_at(node) if axis == -1 else None
        return {(linear.node, 0): linear} if linear else None
    found = [_linears_behind(operand(node, index), place, shapes, by_head) for index, place in sources.items()]
    if None in found:
        return None
    # A broadcast input must not depend on the neurons, as their mean would, since pruning would change it.
    broadcast = [item for index, item in enumerate(node.inputs) if item and index not in sources and not by_head]
    if upstream(broadcast) & {linear.output for own in found for linear in (own or {}).values()}:
        return None
    # x * sigmoid(x) reaches one layer twice, whereas the two halves of a fused gate are two uses of it.
    start = offset_of(value) or 0
    return {(source, start + offset): linear for own in found for (source, offset), linear in (own or {}).items()}


def channel_sources(value: ir.Value, axis: int, shapes: Shapes, by_head: bool) -> dict[int, int] | None:
    """Map each input index of `value`'s producer to the (negative) axis that `axis` of `value` comes from.

    Channels lie on axis -1, or, while a value is split by head, the heads lie on axis -2.
    """
    node, shape = value.producer(), shapes.of(value)
    if node is None or shape is None:
        return None
    if axis == -1 and offset_of(value) is not None:
        return {0: -1}
    if axis == -1 and kind(node) == "Gather" and attribute(node, "axis", 0) == 1 and len(shape) == 3:  # picks tokens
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
    """Return the column at which `value` starts in the value that it was split or sliced from, or else None."""
    node = value.producer()
    if node is not None and kind(node) == "Split" and attribute(node, "axis", 0) in (-1, 2):
        sizes = integers(node, 1, "split")
        return sum(sizes[: value.index()]) if sizes else None
    cut = plain_slice(node)
    return cut[1].start if cut and cut[0] in (-1, 2) and cut[1].start >= 0 else None


def is_plain_linear(value: ir.Value) -> bool:
    """Return whether `value` is just columns of a linear layer, so that a linear map can be folded into that layer."""
    node = value.producer()
    source = operand(node, 0) if node and offset_of(value) is not None else value
    return linear_behind(source) is not None
