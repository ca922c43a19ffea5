"""Merge the linear layers that compute queries, keys and values into one matmul."""

from __future__ import annotations

import os

import numpy as np
import onnx_ir as ir

from onnxpress.graph.edit import (
    ATTENTION,
    CACHED_ATTENTION,
    Builder,
    kind,
    replace,
    sole_reader,
    weight_of,
)
from onnxpress.graph.layers import Linear, add_linear, linear_at
from onnxpress.graph.tensors import Joined
from onnxpress.rewrites.rewrite import Context, Outcome, Rewrite

_MAX_STEPS = 12  # room for a norm and a rotation between the matmul and attention


def merge_linears(model: ir.Model, context: Context) -> Outcome:
    # [x @ A, x @ B] == split(x @ [A B])
    groups: dict[tuple[ir.Value, ir.Node], list[tuple[int, Linear]]] = {}
    for node in model.graph:
        linear = linear_at(node)
        # A weight that layers share stays apart, or it would be stored more than once.
        if linear and sole_reader(linear.weight) and (use := _attention_use(linear.output, _MAX_STEPS)):
            groups.setdefault((linear.input, use[0]), []).append((use[1], linear))
    build, count = Builder(model), 0
    for group in groups.values():
        if len(group) > 1:
            _merge(build, [linear for _, linear in sorted(group, key=lambda item: item[0])])
            count += 1
    return Outcome(count)


def _attention_use(value: ir.Value, steps: int) -> tuple[ir.Node, int] | None:
    for node, index in value.uses():
        if kind(node) in (ATTENTION, CACHED_ATTENTION):
            return node, index
        if steps and kind(node) != "MatMul" and (use := _attention_use(node.outputs[0], steps - 1)):
            return use
    return None


def _merge(build: Builder, linears: list[Linear]) -> None:
    weights = [weight_of(linear.weight) for linear in linears]
    weight = build.weight(_joint_name([linear.weight.name or "" for linear in linears]), Joined(weights))
    bias = None
    if any(linear.bias for linear in linears):
        parts = [
            weight_of(linear.bias).numpy() if linear.bias else np.zeros(part.width, part.dtype.numpy())
            for linear, part in zip(linears, weights, strict=True)
        ]
        bias = build.weight(_joint_name([p.bias.name or "" for p in linears if p.bias]), np.concatenate(parts))
    merged = add_linear(build, linears[0].input, weight, bias)
    results = build.node("Split", merged, [part.width for part in weights], outputs=len(linears), axis=-1)
    for linear, result in zip(linears, results, strict=True):
        replace(linear.output, result)


def _joint_name(names: list[str]) -> str:
    """Name a merged weight: a.query.weight and a.key.weight become a.query+key.weight."""
    paths = [name.split(".") for name in names]
    head = len(os.path.commonprefix(paths))  # noqa: RUF071 (given lists, it compares them item by item)
    tail = len(os.path.commonprefix([path[head:][::-1] for path in paths]))  # noqa: RUF071
    middle = "+".join(".".join(path[head : len(path) - tail]) for path in paths)
    return ".".join([*paths[0][:head], middle, *paths[0][len(paths[0]) - tail :]])


REWRITE = Rewrite("merged_linears", "Q, K and V as one matmul", merge_linears)
