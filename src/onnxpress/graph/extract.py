"""Copy the part of a graph that computes some values, as a model that can run on its own."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence

import onnx_ir as ir

from onnxpress.graph.edit import made_by, operands, subgraphs


def reads(node: ir.Node) -> Iterator[ir.Value]:
    """Yield the inputs of `node` and of the nodes in its subgraphs."""
    for reader in (node, *(inner for graph in subgraphs(node) for inner in graph.all_nodes())):
        yield from operands(reader)


def upstream(values: Iterable[ir.Value], stop: Callable[[ir.Value], bool] = lambda value: False) -> set[ir.Value]:
    """Return `values` and all their ancestors, going no further back than a value for which `stop` is true."""
    seen = set(values)
    pending = list(seen)
    while pending:
        value = pending.pop()
        node = value.producer()
        if node is None or stop(value):
            continue
        sources = set(reads(node)) - seen
        seen |= sources
        pending += sources
    return seen


def inputs_behind(value: ir.Value) -> list[ir.Value]:
    """Return the model's inputs on whose contents `value` depends, leaving out those that only give it a shape."""
    sources = upstream([value], stop=lambda source: made_by(source, "Shape") is not None)
    return [source for source in sources if source.is_graph_input()]


def extract(model: ir.Model, outputs: Sequence[ir.Value]) -> ir.Model:
    """Return a model that computes `outputs`, from those inputs of `model` that they need."""
    needed = upstream(outputs)
    inputs = [value for value in model.graph.inputs if value in needed]
    constants = [value for value in model.graph.initializers.values() if value in needed and value not in inputs]
    copies = {value: ir.Value(name=value.name, type=value.type) for value in inputs}
    copies |= {value: ir.Value(name=value.name, type=value.type, const_value=value.const_value) for value in constants}
    nodes = []
    for node in model.graph:
        if any(value in needed for value in node.outputs):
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
