"""Build If and Loop nodes whose bodies read values directly from the enclosing graph."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import onnx_ir as ir

from onnxpress.graph.edit import Builder

_FLOATS = ir.TensorType(ir.DataType.FLOAT)
Branch = Callable[[Builder], ir.Value]


def either(build: Builder, condition: ir.Value, then: Branch, otherwise: Branch) -> ir.Value:
    """Build an If node that returns the float tensor from `then` if `condition` holds, else from `otherwise`."""

    def branch(compute: Branch, name: str) -> ir.Graph:
        graph = ir.Graph([], [], nodes=[], name=build.name(name))
        result = compute(build.within(graph))
        result.type = _FLOATS
        graph.outputs.append(result)
        return graph

    return build.op("If", condition, then_branch=branch(then, "then"), else_branch=branch(otherwise, "else"))


def collect(
    build: Builder, count: ir.Value, compute: Callable[[Builder, ir.Value], Sequence[ir.Value]]
) -> Sequence[ir.Value]:
    """Build a Loop that calls `compute(body, i)` for each i below `count`, and gathers each result in a sequence.

    Sequences are used because a Loop's scan outputs must all have one shape. An untyped result is assumed to be float.
    """
    number = ir.Value(name=build.name("number"), type=ir.TensorType(ir.DataType.INT64), shape=ir.Shape([]))
    going = ir.Value(name=build.name("going"), type=ir.TensorType(ir.DataType.BOOL), shape=ir.Shape([]))
    graph = ir.Graph([number, going], [going], nodes=[], name=build.name("each"))
    body, empty = build.within(graph), []
    for result in compute(body, number):
        dtype = result.dtype or ir.DataType.FLOAT
        before = ir.Value(name=build.name("before"), type=ir.SequenceType(ir.TensorType(dtype)))
        after = body.op("SequenceInsert", before, result)
        after.type = before.type
        graph.inputs.append(before)
        graph.outputs.append(after)
        empty.append(build.op("SequenceEmpty", dtype=int(dtype)))
    return build.node("Loop", count, None, *empty, outputs=len(empty), body=graph)


def joined(build: Builder, count: ir.Value, compute: Callable[[Builder, ir.Value], ir.Value], axis: int) -> ir.Value:
    """Build a Loop that calls `compute(body, i)` for each i below `count`, and concatenate the results on `axis`."""
    (results,) = collect(build, count, lambda body, number: [compute(body, number)])
    return build.op("ConcatFromSequence", results, axis=axis)


def in_slices(
    build: Builder,
    values: Sequence[ir.Value],
    axis: int,
    size: ir.Value | int,
    compute: Callable[[Builder, list[ir.Value]], Sequence[ir.Value]],
) -> list[ir.Value]:
    """Build a Loop that runs `compute` on slices of `size` along `axis` of `values`, and concatenate the results."""
    count = build.op("Div", build.op("Add", build.size(values[0], axis), build.op("Sub", size, 1)), size)

    def one_slice(body: Builder, number: ir.Value) -> Sequence[ir.Value]:
        start = body.op("Mul", body.op("Unsqueeze", number, [0]), size)
        stop = body.op("Add", start, size)
        return compute(body, [body.op("Slice", value, start, stop, [axis]) for value in values])

    return [build.op("ConcatFromSequence", results, axis=axis) for results in collect(build, count, one_slice)]
