"""Move part of a graph to the layout that the other rewrites expect: the batch first, then the heads.

Each node is copied between a reshape or transpose into that layout and one back. That is correct whatever the axes
mean, and clean-up then cancels each adjacent pair.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Container, Iterable, Sequence
from typing import Any

import onnx_ir as ir

from onnxpress.graph.edit import (
    ATTENTION,
    ELEMENTWISE,
    LAST_AXIS_NORMS,
    Builder,
    attribute,
    integers,
    kind,
    made_by,
    operand,
    operands,
    replace,
    sole_reader,
)
from onnxpress.graph.layers import linear_at
from onnxpress.graph.shapes import Shapes
from onnxpress.rewrites.selections import inverse, permuted

View = Callable[[ir.Value], ir.Value]


def heads_apart(model: ir.Model) -> int:
    """Unfold [batch * heads, queries, keys] to [batch, heads, queries, keys] in and around matmuls of activations."""
    shapes, build = Shapes(model), Builder(model)
    nodes = {node: heads for node in model.graph if (heads := _folded_heads(node, shapes)) > 1}
    chosen = _connected([node for node in nodes if kind(node) == "MatMul"], nodes)

    def into(value: ir.Value) -> ir.Value:
        shape = shapes.of(value) or ()
        if len(shape) < 3 or isinstance(shape[0], int):  # it broadcasts as before
            return value
        return unfold_heads(build, value, shape[0].factor)

    return _relay(build, chosen, into, functools.partial(fold_heads, build), _with_one_more_axis)


def keys_last(model: ir.Model) -> int:
    """Where attention scores are transposed, put through a softmax and transposed back, remove both transposes."""
    shapes, build, count = Shapes(model), Builder(model), 0
    for softmax in [node for node in model.graph if kind(node) == "Softmax"]:
        back = sole_reader(softmax.outputs[0], "Transpose")
        chain = _chain_from_transpose(softmax, shapes) if back and sole_reader(back.outputs[0], "MatMul") else None
        if back and chain and (perm := attribute(back, "perm")):
            count += _transposed(build, shapes, chain, list(perm))
    return count


def batch_first(model: ir.Model) -> int:
    """Move per-token nodes from torch.nn.MultiheadAttention's [length, batch, width] to [batch, length, width]."""
    views = [made_by(node.inputs[0], "Transpose") for node in model.graph if kind(node) == ATTENTION]
    turned = [operand(view, 0) for view in views if view and tuple(attribute(view, "perm", ())) == (1, 0, 2)]
    if not turned:
        return 0
    shapes = Shapes(model)
    fronts = {(shapes.of(value) or ())[:2] for value in turned}
    nodes = [
        node
        for node in model.graph
        if len(shape := shapes.of(node.outputs[0]) or ()) == 3 and shape[:2] in fronts and _is_by_token(node, shapes)
    ]
    return _transposed(Builder(model), shapes, nodes, [1, 0, 2])


def split_heads(build: Builder, value: ir.Value, heads: int, size: int) -> ir.Value:
    """Turn [batch, length, heads * size] into [batch, heads, length, size]."""
    return build.op("Transpose", build.op("Reshape", value, [0, 0, heads, size]), perm=[0, 2, 1, 3])


def join_heads(build: Builder, value: ir.Value, width: int, perm: Sequence[int] = (0, 2, 1, 3)) -> ir.Value:
    """Undo `split_heads`, giving [batch, length, width]. For another layout, `perm` brings the length to axis 1."""
    return build.op("Reshape", build.op("Transpose", value, perm=perm), [0, 0, width])


def unfold_heads(build: Builder, value: ir.Value, heads: int) -> ir.Value:
    """Reshape [batch * heads, rows, columns] to [batch, heads, rows, columns]."""
    return build.op("Reshape", value, build.op("Concat", [-1, heads], build.sizes(value, 1, 2), axis=0))


def fold_heads(build: Builder, value: ir.Value) -> ir.Value:
    """Reshape [batch, heads, rows, columns] to [batch * heads, rows, columns]."""
    return build.op("Reshape", value, build.op("Concat", [-1], build.sizes(value, 2, 3), axis=0))


def _relay(
    build: Builder, nodes: Iterable[ir.Node], into: View, back: View, changes: Callable[[ir.Node], dict[str, Any]]
) -> int:
    moved: dict[ir.Value, ir.Value] = {}
    chosen, into = set(nodes), functools.cache(into)
    for node in [node for node in build.model.graph if node in chosen]:
        inputs = [
            value if value is None or (index and _takes_settings(node)) else moved.get(value) or into(value)
            for index, value in enumerate(node.inputs)
        ]
        attributes = {name: item.value for name, item in node.attributes.items()} | changes(node)
        moved[node.outputs[0]] = build.op(kind(node), *inputs, **attributes)
    for old, new in moved.items():
        replace(old, back(new))
    return len(moved)


def _takes_settings(node: ir.Node) -> bool:
    """Whether the node's inputs after the first are weights or bounds, which a change of layout must leave alone."""
    return kind(node) in ("Slice", "Clip", *LAST_AXIS_NORMS) or linear_at(node) is not None


def _transposed(build: Builder, shapes: Shapes, nodes: list[ir.Node], perm: list[int]) -> int:
    def into(value: ir.Value) -> ir.Value:
        shape = shapes.of(value) or ()
        if all(dim == 1 for dim in shape) or (len(shape) == 1 and perm[-1] == len(perm) - 1):
            return value
        missing = list(range(len(perm) - len(shape)))
        return permuted(build, build.op("Unsqueeze", value, missing) if missing else value, perm)

    def changes(node: ir.Node) -> dict[str, Any]:
        return {"axis": perm.index(attribute(node, "axis", -1) % len(perm))} if kind(node) == "Softmax" else {}

    return _relay(build, nodes, into, lambda value: permuted(build, value, inverse(perm)), changes)


def _is_known(node: ir.Node, shapes: Shapes) -> bool:
    return len(node.outputs) == 1 and None not in map(shapes.of, (*operands(node), *node.outputs))


def _is_by_token(node: ir.Node, shapes: Shapes) -> bool:
    if not _is_known(node, shapes):
        return False
    if kind(node) == "Slice":
        return integers(node, 3, "axes") in ([-1], [2])
    if kind(node) in LAST_AXIS_NORMS:
        return attribute(node, "axis", -1) in (-1, 2) and all(shapes.rank(value) == 1 for value in operands(node)[1:])
    return kind(node) in ELEMENTWISE or linear_at(node) is not None


def _chain_from_transpose(node: ir.Node, shapes: Shapes) -> list[ir.Node] | None:
    if not _is_known(node, shapes):
        return None
    for value in operands(node):
        source = value.producer()
        if source is None or sole_reader(value) is None or shapes.of(value) != shapes.of(node.outputs[0]):
            continue
        if kind(source) == "Transpose" and made_by(source.inputs[0], "MatMul"):
            return [node]
        if kind(source) in ELEMENTWISE and (chain := _chain_from_transpose(source, shapes)):
            return [*chain, node]
    return None


def _folded_heads(node: ir.Node, shapes: Shapes) -> int:
    """Return the number of heads folded into the node's batch axis, or 1 if the node cannot be unfolded."""
    result = shapes.of(node.outputs[0]) or ()
    if not _is_known(node, shapes) or len(result) != 3 or isinstance(result[0], int):
        return 1
    if any(len(shape := shapes.of(value) or ()) == 3 and shape[0] not in (1, result[0]) for value in node.inputs):
        return 1
    return result[0].factor if _leaves_first_axis(node, shapes) else 1


def _leaves_first_axis(node: ir.Node, shapes: Shapes) -> bool:
    if kind(node) == "MatMul":
        return all(shapes.rank(value) == 3 for value in node.inputs)
    if kind(node) == "Transpose":
        return bool(attribute(node, "perm", [2])[0] == 0)
    if kind(node) in ("Softmax", "GatherElements"):
        same = shapes.of(node.inputs[0]) or ()
        axis = attribute(node, "axis", -1 if kind(node) == "Softmax" else 0)
        return bool(axis % 3) and same[:1] == (shapes.of(node.outputs[0]) or ())[:1]
    return kind(node) in ELEMENTWISE


def _connected(seeds: list[ir.Node], allowed: Container[ir.Node]) -> set[ir.Node]:
    """Return `seeds`, and every node that is connected to one of them through `allowed` nodes alone."""
    found, pending = set(seeds), list(seeds)
    while pending:
        node = pending.pop()
        near = {other for other in (*node.predecessors(), *node.successors()) if other in allowed} - found
        found |= near
        pending += near
    return found


def _with_one_more_axis(node: ir.Node) -> dict[str, Any]:
    if kind(node) == "Transpose":
        return {"perm": [0, *(axis + 1 for axis in attribute(node, "perm"))]}
    return {"axis": attribute(node, "axis", -1) % 3 + 1} if kind(node) in ("Softmax", "GatherElements") else {}
