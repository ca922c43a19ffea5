"""Make a region run on packed tokens.

A packed value keeps its rank, with batch size 1 and all T tokens on the position axis, so the region's nodes stay as
they are. Values are packed where they enter the region, and unpacked, with zeros for padding, where they leave.
"""

from __future__ import annotations

import dataclasses
import functools

import numpy as np
import onnx_ir as ir

from onnxpress.graph.edit import Builder, operand, replace, sort_and_prune
from onnxpress.graph.shapes import Shapes
from onnxpress.rewrites.attention_node import Packing, attention_at
from onnxpress.rewrites.axes import resize
from onnxpress.rewrites.padding.region import Axes, Region
from onnxpress.rewrites.selections import front_order, inverse, permuted


def repack(model: ir.Model, shapes: Shapes, region: Region) -> None:
    build = Builder(model)
    keys, packing = _packing(build, region)
    exits = [
        (value, axes, [(reader, index) for reader, index in value.uses() if (reader, index) not in region.entries])
        for node, axes in region.nodes.items()
        for value in node.outputs
    ]
    for node, (batch_axis, axis) in region.nodes.items():
        resize(build, node, axis, batch_axis, shapes)
    pack = functools.cache(functools.partial(_pack, build, shapes, packing))
    for (node, index), entry_axes in region.entries.items():
        if operand(node, index).producer() not in region.nodes:
            node.replace_input_with(index, pack(operand(node, index), *entry_axes))

    # -1 picks the row of zeros that is put after the last token.
    slots_or_zeros = build.op("Where", region.real, packing.slots, -1)
    picked = []
    for value, axes, uses in exits:
        unpack = functools.partial(_unpack, build, value, shapes.rank(value) or 0, axes)
        spread = unpack(slots_or_zeros, zeros=True)
        for reader, index in uses:
            if reader in region.selections:
                slots = region.selections[reader].apply(build, packing.slots, 2, 1, 0)
                picked.append((reader.outputs[0], unpack(slots)))
            elif (reader, index) in region.for_biases:  # a bias needs the kept padded positions, and ignores the rest
                reader.replace_input_with(index, unpack(packing.slots))
            else:
                reader.replace_input_with(index, spread)
        if value.is_graph_output():
            inner_uses = value.uses()
            replace(value, spread)
            value.shape = None
            for reader, index in inner_uses:
                reader.replace_input_with(index, value)
    for old, new in picked:
        replace(old, new)
    for node in region.attentions:
        packed = dataclasses.replace(
            attention_at(node), real=keys, packing=packing, packed_queries=node in region.nodes
        )
        replace(node.outputs[0], packed.add_to(build))
    sort_and_prune(model)


def _packing(build: Builder, region: Region) -> tuple[ir.Value, Packing]:
    """Return the mask of the tokens that serve as keys, and the packing of all the tokens that are kept."""
    shape, counts = build.op("Shape", region.real), build.cast(region.real, ir.DataType.INT64)
    positions = build.op("Range", 0, build.op("Gather", shape, 1), 1)
    # A row with no real token keeps its first, so that attention always has a key.
    stand_ins = build.op("Less", positions, build.op("Sub", 1, build.reduce("ReduceMax", counts, 1)))
    keys = kept = build.op("Or", region.real, stand_ins)
    if region.selections:
        grid = build.op("Expand", positions, shape)
        for selection in dict.fromkeys(region.selections.values()):
            read = selection.apply(build, grid, 2, 1, 0)
            flags = build.op("Expand", np.array(True), build.op("Shape", read))
            kept = build.op("ScatterElements", kept, read, flags, axis=1)
        groups = [build.op("Unsqueeze", group, [1]) for group in (build.op("Xor", kept, keys), keys)]
        found = build.op("Gather", build.op("NonZero", build.op("Concat", *groups, axis=1)), [0, 2])
    else:
        found = build.op("NonZero", keys)
    places = build.op("Transpose", found, perm=[1, 0])
    zeros = build.op("ConstantOfShape", shape, value=ir.Tensor(np.zeros(1, np.int64)))
    slots = build.op("ScatterND", zeros, places, build.op("Range", 0, build.size(places, 0), 1))
    return keys, Packing(kept, build.op("Unsqueeze", places, [0]), slots)


def _pack(
    build: Builder, shapes: Shapes, packing: Packing, value: ir.Value, batch_axis: int | None, axis: int
) -> ir.Value:
    shape = shapes.of(value) or ()
    if batch_axis is None:  # the same for every row, as position embeddings are
        return build.op(
            "Gather", value, build.op("Reshape", build.op("Gather", packing.places, 1, axis=2), [-1]), axis=axis
        )
    places = packing.places
    if shape[axis] == 1:  # the same at every position
        places = build.op("Mul", places, [1, 0])
    order = front_order(len(shape), batch_axis, axis)
    return permuted(build, build.op("GatherND", permuted(build, value, order), places), inverse(order))


def _unpack(build: Builder, value: ir.Value, rank: int, axes: Axes, slots: ir.Value, zeros: bool = False) -> ir.Value:
    """Gather the packed tokens at `slots`, which is [batch, positions]. With `zeros`, slot -1 gives zeros."""
    order = front_order(rank, *axes)
    tokens = permuted(build, value, order)
    if zeros:
        tokens = build.op("Pad", tokens, [0] * rank + [0, 1] + [0] * (rank - 2))
    return permuted(build, build.op("Squeeze", build.op("Gather", tokens, slots, axis=1), [0]), inverse(order))
