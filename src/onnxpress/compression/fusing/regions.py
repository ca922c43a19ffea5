"""Find the largest subgraph around each attention that the fused kernels can run, and replace it with one node."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import dataclass

import onnx_ir as ir

from onnxpress.compression.fusing.linears import Layers
from onnxpress.compression.fusing.translation import Sequences, ShapeOf, Translation, matrix_inputs
from onnxpress.graph import dims
from onnxpress.graph.edit import ATTENTION, Builder, kind, operands, replace, sort_and_prune
from onnxpress.graph.extract import reads, upstream
from onnxpress.graph.shapes import Shapes
from onnxpress.rewrites.attention_node import attention_at
from onnxpress.runtime.fused import program as p

PROGRAM = "onnxpress.Program"


@dataclass(frozen=True)
class Carved:
    programs: dict[ir.Node, p.Program]
    refusals: list[str]  # why each remaining attention node could not be fused
    shape_of: ShapeOf


def carve(model: ir.Model, layers: Layers) -> Carved:
    shapes, origins = Shapes(model), dict[ir.Value, ir.Value]()  # a program's output has the shape of what it replaced

    def shape_of(value: ir.Value) -> dims.Shape | None:
        return shapes.of(origins.get(value, value))

    build, programs, refusals = Builder(model), dict[ir.Node, p.Program](), list[str]()
    for value in model.graph.inputs:  # an Identity makes the first ONNX graph check and type each input
        readers, copy = value.uses(), build.op("Identity", value)
        copy.type, origins[copy] = value.type, value
        for node, index in readers:
            if value in matrix_inputs(node) or kind(node) == ATTENTION:
                node.replace_input_with(index, copy)
    sort_and_prune(model)
    for attention in [node for node in model.graph if kind(node) == ATTENTION]:
        if attention.graph is None:  # an earlier attention's program has absorbed it
            continue
        try:
            region = _grow(model, attention, shape_of, layers)
            node, program = _replace(build, region, shape_of, origins)
        except ValueError as error:
            refusals.append(str(error))
            continue
        programs[node] = program
        sort_and_prune(model)
    return Carved(programs, refusals, shape_of)


def _grow(model: ir.Model, attention: ir.Node, shape_of: ShapeOf, layers: Layers) -> Translation:
    """Translate the nodes that lead to `attention`, and all later ones reachable without leaving the program."""
    sequences, left_out = Sequences.of(attention_at(attention), shape_of), set[ir.Node]()
    while True:
        region, seeds = Translation(sequences, shape_of, layers), _leading_to(attention, left_out)
        outside: set[ir.Value] = set()  # values that nodes outside the program compute from its results
        for node in model.graph:
            follows = node not in left_out and any(value in region.matrices for value in matrix_inputs(node))
            try:
                if node in seeds or follows:
                    region.add(node, unreadable=outside)
                    continue
            except ValueError:
                if node in seeds:
                    detours = upstream(value for value in operands(node) if value in outside)
                    blamed = {own for own in region.reads if not detours.isdisjoint(own.outputs)}
                    if node is attention and not blamed:
                        raise
                    left_out |= blamed or {node}
                    break
            if any(value in outside or value in region.matrices for value in reads(node)):
                outside.update(node.outputs)
        else:
            return region


def _leading_to(attention: ir.Node, left_out: Collection[ir.Node]) -> set[ir.Node]:
    found, pending = {attention}, [attention]
    while pending:
        for node in (value.producer() for value in matrix_inputs(pending.pop())):
            if node is None or node in found or node in left_out or kind(node) == ATTENTION:
                continue
            if matrix_inputs(node):
                found.add(node)
                pending.append(node)
    # Leave the sum of the embeddings to ONNX Runtime, since copying each into the program would take as long.
    for node in attention.graph or ():
        is_first = not any(value.producer() in found for value in matrix_inputs(node))
        if node in found and is_first and kind(node) == "Add":
            found.remove(node)
    return found


def _replace(
    build: Builder, region: Translation, shape_of: ShapeOf, origins: dict[ir.Value, ir.Value]
) -> tuple[ir.Node, p.Program]:
    inputs = [value for own in region.reads.values() for value in own if value not in region.matrices]
    tokens, masks = _tokens(build, region.sequences, inputs, shape_of)
    needed = set(build.graph.outputs)  # values used outside the program; its own Reshapes need no shape input
    for node in reversed(build.graph):
        if node not in region.reads and (not needed.isdisjoint(node.outputs) or kind(node) == PROGRAM):
            needed.update(reads(node))
        needed.update(value for value in region.reads.get(node, ()) if value not in region.matrices)
    results = [value for value in region.matrices if value in needed]
    outputs = [
        p.Output(value.name or "", matrix.number, region.port_shape(value), matrix.is_batch_second)
        for value, matrix in zip(results, map(region.matrices.__getitem__, results), strict=True)
    ]
    made = build.node(PROGRAM, *dict.fromkeys([*inputs, *masks]), outputs=len(results))
    for old, new, output in zip(results, made, outputs, strict=True):
        replace(old, new)
        old.name, new.name, new.type, origins[new] = build.name("replaced"), output.name, old.type, old
    producer = made[0].producer()
    assert producer is not None
    return producer, p.Program(tokens, tuple(region.operations), tuple(outputs))


def _tokens(
    build: Builder, sequences: Sequences, inputs: Collection[ir.Value], shape_of: ShapeOf
) -> tuple[p.Tokens, list[ir.Value]]:
    sources = upstream(inputs)
    earlier = [v for v in (*build.graph.inputs, *(v for node in build.graph for v in node.outputs)) if v in sources]

    def length(dim: dims.Dim | None) -> ir.Value | list[int]:
        if isinstance(dim, int):
            return [dim]
        for value in earlier:
            for axis, own in enumerate(shape_of(value) or ()):
                # In Swin, attention's batch is a multiple of the input's: one entry for each window of each image.
                if dim is not None and isinstance(times := dims.quotient(dim, own), int):
                    found = build.sizes(value, axis)
                    return found if times == 1 else build.op("Mul", found, times)
        raise ValueError("no tensor before it shows its batch's size")

    kept = sequences.kept
    if kept is None:
        kept = build.op(
            "Concat", *map(length, (sequences.batch, dims.quotient(sequences.tokens, sequences.batch))), axis=0
        )
        kept.dtype = ir.DataType.INT64
    masks = [kept, sequences.real, *(sequences.sharing or (None, None))]
    names = [(value.name or "") if value else "" for value in masks]
    return p.Tokens(names[0], sequences.kept is not None, *names[1:]), [value for value in masks if value]
