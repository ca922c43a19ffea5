"""Rewrite indexing of a few positions of a tensor as Gather or GatherND, the two forms that other rewrites match."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxpress.graph.edit import (
    FLOATS,
    RESHAPES,
    Builder,
    attribute,
    constant,
    kind,
    made_by,
    operand,
    optional,
    plain_slice,
    replace,
    scalar,
    sort_and_prune,
)
from onnxpress.graph.shapes import Shapes
from onnxpress.rewrites.axes import sources_of, traced


@dataclass(frozen=True)
class Selection:
    """A choice of positions: Gather with `indices` [count], or if `per_row`, GatherND with [batch, count, 1]."""

    indices: ir.Value
    per_row: bool

    def apply(self, build: Builder, value: ir.Value, rank: int, axis: int, batch_axis: int | None) -> ir.Value:
        """Select from `value` along `axis`. If `batch_axis` is None, `value` is first broadcast over rows on axis 0."""
        if not self.per_row:
            return build.op("Gather", value, self.indices, axis=axis)
        if batch_axis is None:
            rows = build.op("Concat", build.sizes(self.indices, 0), [1] * (rank - 1), axis=0)
            value, batch_axis = build.op("Expand", value, rows), 0
        order = front_order(rank, batch_axis, axis)
        picked = build.op("GatherND", permuted(build, value, order), self.indices, batch_dims=1)
        return permuted(build, picked, inverse(order))


def front_order(rank: int, *axes: int) -> list[int]:
    return [*axes, *(axis for axis in range(rank) if axis not in axes)]


def inverse(order: list[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


def permuted(build: Builder, value: ir.Value, order: list[int]) -> ir.Value:
    return value if order == sorted(order) else build.op("Transpose", value, perm=order)


def selection_at(node: ir.Node, shapes: Shapes) -> tuple[Selection, int] | None:
    """Return the selection that `node` applies to its first input and the axis, or None if it is no selection."""
    if kind(node) not in ("Gather", "GatherND") or not _is_activation(operand(node, 0)):
        return None
    source, indices = shapes.of(node.inputs[0]), shapes.of(node.inputs[1])
    if source is None or indices is None:
        return None
    if kind(node) == "Gather":
        axis = attribute(node, "axis", 0) % len(source)
        return (Selection(operand(node, 1), False), axis) if len(indices) == 1 else None
    per_row = attribute(node, "batch_dims", 0) == 1 and len(indices) == 3 and indices[-1] == 1
    return (Selection(operand(node, 1), True), 1) if per_row else None


@dataclass(frozen=True)
class _Spelling:
    node: ir.Node
    axis: int
    indices: ir.Value  # [count], or [batch, count] if `per_row`
    per_row: bool
    count: int | None
    drops_axis: bool


def respell_selections(model: ir.Model) -> None:
    """Turn indexing, slicing and torch.gather into selections, and all the selections of one value into one."""
    shapes, build = Shapes(model), Builder(model)
    groups: dict[tuple[ir.Value, int], list[_Spelling]] = {}
    for node in list(model.graph):
        source = optional(node, 0)
        if source is not None and _is_activation(source) and (found := _spelling(build, shapes, node)):
            groups.setdefault((source, found.axis), []).append(found)
    for (source, axis), group in groups.items():
        length = (shapes.of(source) or ())[axis]
        few = not isinstance(length, int) or sum(item.count or 1 for item in group) <= length / 2
        if few and any(made_by(value, "MatMul") for value, _ in traced(source, axis, shapes)):
            _respell(build, shapes, axis, group)
    sort_and_prune(model)


def _is_activation(value: ir.Value) -> bool:
    return value.dtype in FLOATS and value.producer() is not None


def _respell(build: Builder, shapes: Shapes, axis: int, group: list[_Spelling]) -> None:
    source, per_row = operand(group[0].node, 0), any(item.per_row for item in group)
    parts = [item.indices for item in group]
    if per_row:
        like = next(item.indices for item in group if item.per_row)
        rows = build.op("Concat", build.sizes(like, 0), [1], axis=0)
        parts = [item.indices if item.per_row else build.op("Expand", item.indices, rows) for item in group]
    indices = parts[0] if len(parts) == 1 else build.op("Concat", *parts, axis=-1)
    selection = Selection(build.op("Unsqueeze", indices, [2]) if per_row else indices, per_row)
    results = [selection.apply(build, source, shapes.rank(source) or 0, axis, 0)]
    if len(group) > 1:
        counts = build.op("Concat", *(build.sizes(part, -1) for part in parts), axis=0)
        results = list(build.node("Split", results[0], counts, outputs=len(group), axis=axis))
    for item, result in zip(group, results, strict=True):
        replace(item.node.outputs[0], build.op("Squeeze", result, [axis]) if item.drops_axis else result)


def _spelling(build: Builder, shapes: Shapes, node: ir.Node) -> _Spelling | None:
    source, indices = shapes.of(node.inputs[0]), shapes.of(optional(node, 1))
    if not source or indices is None:
        return None
    axis = attribute(node, "axis", 0) % len(source)
    count = indices[-1] if indices and isinstance(indices[-1], int) else None
    if kind(node) == "Gather" and len(indices) <= 1:
        known = constant(node.inputs[1])
        if known is not None:
            flat = build.constant(known.astype(np.int64).reshape(-1))
        else:
            flat = build.op("Reshape", build.cast(operand(node, 1), ir.DataType.INT64), [-1])
        return _Spelling(node, axis, flat, False, count, drops_axis=not indices)
    if kind(node) == "Slice":
        return _sliced(build, shapes, node)
    if kind(node) == "GatherElements" and axis == 1 and indices[:1] + indices[2:] == source[:1] + source[2:]:
        # torch.gather, with one index spread over all channels
        expand = made_by(node.inputs[1], "Expand", "Tile")
        narrow = shapes.of(expand.inputs[0]) if expand else None
        if expand and narrow == (*indices[:2], *[1] * (len(source) - 2)):
            rows = build.cast(build.op("Reshape", expand.inputs[0], [0, 0]), ir.DataType.INT64)
            return _Spelling(node, 1, rows, True, None, drops_axis=False)
    if kind(node) == "GatherND" and not attribute(node, "batch_dims", 0) and len(indices) in (2, 3) and count == 2:
        # x[arange(batch), positions]
        pair = made_by(node.inputs[1], "Concat")
        if pair and len(pair.inputs) == 2 and indices[0] == source[0] and _counts_rows(operand(pair, 0), 0, shapes):
            rows = build.op("Reshape", pair.inputs[1], [0, -1])
            return _Spelling(node, 1, rows, True, None, drops_axis=len(indices) == 2)
    return None


def _sliced(build: Builder, shapes: Shapes, node: ir.Node) -> _Spelling | None:
    cut, source, result = plain_slice(node), shapes.of(node.inputs[0]) or (), shapes.of(node.outputs[0])
    if cut is None or result is None:
        return None
    axis, span = cut[0] % len(source), cut[1]
    length = source[axis]
    positions = list(range(length)[span]) if isinstance(length, int) else [span.start]
    if result[axis] != len(positions) or not positions:
        return None
    return _Spelling(node, axis, build.constant(positions), False, len(positions), drops_axis=False)


def _counts_rows(value: ir.Value, axis: int, shapes: Shapes) -> bool:
    """Whether `value` holds 0, 1, 2, ... along `axis`, and varies along no other."""
    known, node = constant(value), value.producer()
    if known is not None:
        rows = np.moveaxis(known, axis, 0).reshape(known.shape[axis], -1)
        return bool((rows == np.arange(len(rows))[:, None]).all())
    if kind(node) == "Range" and node is not None:
        return scalar(node.inputs[0]) == 0 and scalar(node.inputs[2]) == 1
    if node is None or kind(node) not in (*RESHAPES, "Expand", "Cast"):
        return False
    sources = sources_of(node, axis, shapes)
    return sources is not None and _counts_rows(operand(node, 0), sources[0], shapes)
