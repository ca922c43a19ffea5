"""Compute a prefix that the rows of a batch share only once, such as a reranker's prompt and query.

Under causal attention a token's result depends only on the tokens up to it. A token whose prefix equals that of the row
above therefore has the same result, and is left out of all per-token work.
"""

from __future__ import annotations

import dataclasses

import numpy as np
import onnx_ir as ir

from onnxpress.graph.edit import ATTENTION, Builder, attribute, kind, operand, replace
from onnxpress.graph.extract import upstream
from onnxpress.rewrites.attention_node import Packing, Sharing, attention_at
from onnxpress.rewrites.rewrite import Context, Outcome, Rewrite

INT64 = ir.DataType.INT64


def share_prefixes(model: ir.Model, context: Context) -> Outcome:
    groups: dict[Packing, list[ir.Node]] = {}
    for node in model.graph:
        if kind(node) == ATTENTION and (packing := attention_at(node).packing):
            groups.setdefault(packing, []).append(node)
    count = 0
    for packing, nodes in groups.items():
        mixing = [item for item in map(attention_at, nodes) if item.packed_queries]
        entries = [node for node in packing.places.consumers() if kind(node) != ATTENTION]
        if mixing and all(item.causal for item in mixing) and all(_is_comparable(n, packing) for n in entries):
            _share(Builder(model), packing, entries, nodes)
            count += len(mixing)
    return Outcome(count)


def _is_comparable(entry: ir.Node, packing: Packing) -> bool:
    """Whether `entry` packs per-token values or positions that are known before any packed node runs."""
    if kind(entry) == "GatherND":
        return packing.places not in upstream([operand(entry, 0)])
    return kind(entry) == "Gather" and attribute(entry, "axis") == 2


def _share(build: Builder, packing: Packing, entries: list[ir.Node], attentions: list[ir.Node]) -> None:
    exits = [(node, index) for node, index in packing.slots.uses() if kind(node) != ATTENTION]
    sharing = _sharing(build, packing, [build.op(kind(node), *node.inputs, **node.attributes) for node in entries])
    places = build.op("Gather", packing.places, sharing.distinct, axis=1)
    for node in entries:
        node.replace_input_with(node.inputs.index(packing.places), places)
    slots = build.op("Gather", sharing.stand_ins, packing.slots)
    for node, index in exits:
        node.replace_input_with(index, slots)
    for node in attentions:
        replace(node.outputs[0], dataclasses.replace(attention_at(node), sharing=sharing).add_to(build))


def _sharing(build: Builder, packing: Packing, inputs: list[ir.Value]) -> Sharing:
    """Build the maps between all tokens and distinct ones, by comparing `inputs`, each [1, T, ...], across rows."""
    lengths = build.reduce("ReduceSum", build.cast(packing.kept, INT64), 1, keep=False)
    rows = build.op("Reshape", build.op("Gather", packing.places, 0, axis=2), [-1])
    tokens = build.op("Range", 0, build.size(rows, 0), 1)
    starts = build.op("Gather", build.op("CumSum", lengths, 0, exclusive=1), rows)
    ranks = build.op("Sub", tokens, starts)

    length_above = build.op("Gather", build.op("Pad", lengths, [1, 0]), rows)
    above = build.op("Sub", tokens, length_above)
    same = build.cast(build.op("Less", ranks, length_above), INT64)
    for value in inputs:
        own = build.op("Flatten", build.op("Squeeze", value, [0]))
        equal = build.cast(build.op("Equal", own, build.op("Gather", own, above)), INT64)
        same = build.op("Mul", same, build.reduce("ReduceMin", equal, 1, keep=False))
    differs = build.op("Sub", 1, same)
    before_row = build.op("Gather", build.op("CumSum", differs, 0, exclusive=1), starts)
    is_new = build.cast(build.op("Greater", build.op("CumSum", differs, 0), before_row), INT64)

    # Ordered by position and then by row, a repeated token comes straight after the token that it repeats.
    cells = build.op("Add", build.op("Mul", ranks, build.size(lengths, 0)), rows)
    size = build.op("Unsqueeze", build.op("Size", packing.kept), [0])
    empty = build.op("ConstantOfShape", size, value=ir.Tensor(np.zeros(1, np.int64)))
    new_cells, cell_tokens = (build.op("ScatterElements", empty, cells, numbers) for numbers in (is_new, tokens))
    by_rank = build.op("Gather", cell_tokens, build.op("Reshape", build.op("NonZero", new_cells), [-1]))
    originals = build.op(
        "Gather", by_rank, build.op("Sub", build.op("Gather", build.op("CumSum", new_cells, 0), cells), 1)
    )
    stand_ins = build.op("Sub", build.op("Gather", build.op("CumSum", is_new, 0), originals), 1)
    return Sharing(build.op("Reshape", build.op("NonZero", is_new), [-1]), stand_ins)


REWRITE = Rewrite("shared_prefixes", "layers that compute a shared prefix once", share_prefixes)
