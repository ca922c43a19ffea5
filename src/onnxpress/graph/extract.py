"""Copy the part of a graph that computes some values, as a model that can run on its own."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

import onnx_ir as ir

from onnxpress.graph.edit import made_by, operands, subgraphs


def upstream(values: Iterable[ir.Value], stop: Callable[[ir.Value], bool] = lambda value: False) -> set[ir.Value]:
    """Return `values` and all their ancestors, going no further back than a value for which `stop` is true."""
    seen = set(values)
    pending = list(seen)
    while pending:
        value = pending.pop()
        node = value.producer()
        if node is None or stop(value):
            continue
        readers = [node, *(inner for graph in subgraphs(node) for inner in graph.all_nodes())]
        sources = {source for reader in readers for source in operands(reader)} - seen
        seen |= sources
        pending += sources
    return seen


def content_behind(value: ir.Value) -> set[ir.Value]:
    """Return `value` and its ancestors, except those that it depends on only through their shape."""
    return upstream([value], stop=lambda source: made_by(source, "Shape") is not None)


def inputs_behind(value: ir.Value) -> list[ir.Value]:
    """The model's inputs on whose contents `value` depends."""
    return [source for source in content_behind(value) if source.is_graph_input()]


def extract(model: ir.Model, outputs: Sequence[ir.Value], given: Sequence[ir.Value] = ()) -> ir.Model:
    """Return a model that computes `outputs`. Its inputs are `given`, plus any inputs of `model` that it needs."""
    needed = upstream(outputs, stop=lambda value: value in given)
    inputs = [*given, *(value for value in model.graph.inputs if value in needed and value not in given)]
    constants = [value for value in model.graph.initializers.values() if value in needed and value not in inputs]
    copies = {value: ir.Value(name=value.name, type=value.type) for value in inputs}
    copies |= {value: ir.Value(name=value.name, type=value.type, const_value=value.const_value) for value in constants}
    nodes = []
    for node in model.graph:
        if any(value in needed and value not in given for value in node.outputs):
            copies |= {value: ir.Value(name=value.name, type=value.type) for value in node.outputs}
            sources = [None if value is None else copies[value] for value in node.inputs]
            results = [copies[value] for value in node.outputs]
            nodes.append(ir.Node(node.domain, node.op_type, sources, node.attributes.values(), outputs=results))
    graph = ir.Graph(
        [copies[value] for value in inputs],
        [copies[value] for value in outputs],
        nodes=nodes,
        initializers=[copies[value] for value in constants],
        opset_imports=dict(model.opset_imports),
        name="part",
    )
    return ir.Model(graph, ir_version=model.ir_version)
