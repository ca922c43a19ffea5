"""Cut a graph at its programs, and write the programs and the graphs between them."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir

from onnxpress.compression.finishing import finished
from onnxpress.compression.fusing.linears import Layers
from onnxpress.compression.fusing.regions import Carved, carve
from onnxpress.compression.fusing.tensors import WrittenTensors
from onnxpress.graph.edit import ATTENTION, is_used, kind, operands, sort_and_prune
from onnxpress.graph.extract import reads, upstream
from onnxpress.graph.layout import to_bytes
from onnxpress.graph.normalize import finish
from onnxpress.graph.parts import apart, has_two_parts
from onnxpress.graph.ports import has_cache, output_names
from onnxpress.quantization.plan import Plan, plain_plan
from onnxpress.quantization.qdq import STATIC
from onnxpress.quantization.schemes import find_scheme, quantizes_activations
from onnxpress.quantization.settings import Settings
from onnxpress.quantization.sites import Role, Weight, find_weights
from onnxpress.runtime.fused import program as p
from onnxpress.runtime.fused.engine import graph_path, program_path
from onnxpress.runtime.generation.ports import encoder_beside
from onnxpress.targets import CPU


@dataclass(frozen=True)
class Fusing:
    files: tuple[Path, ...]
    layers: int  # the number of attention layers that the fused kernels run
    all_layers: int
    why_not: str = ""  # why the other layers are not fused, or why there are no files


def write_fused(graph: ir.Model, settings: Settings, plan: Plan | None, written_files: Sequence[Path]) -> Fusing:
    """Write the fused engine's files beside `written_files`, which must come from the same graph, settings and plan."""
    model, path = _without_decoder(graph), encoder_beside(written_files[0]) or written_files[0]
    all_layers, written = sum(kind(node) == ATTENTION for node in model.graph), WrittenTensors(path)
    finish(model)  # programs refer to values by their names, which this makes unique
    weights = find_weights(model)
    plan = _with_formats_of_tables(plan or plain_plan(weights, settings), weights, settings)
    carved = carve(model, Layers(model, plan, settings, written))
    operations = [item for program in carved.programs.values() for item in program.operations]
    if not any(isinstance(item, p.Linear) and item.is_integer for item in operations):
        why_not = (
            f"its attention does not fit the kernels: {carved.refusals[0]}"
            if carved.refusals
            else "none of its layers is in int8"
        )
        return Fusing((), 0, all_layers, why_not)
    parts, graphs = list[p.Graph | p.Program](), dict[Path, bytes]()
    for part in _parts(model, carved):
        if isinstance(part, p.Program):
            parts.append(part)
            continue
        is_light = all(site.role is Role.LOOKUP for weight in find_weights(part) for site in weight.sites)
        small = finished(part, dataclasses.replace(settings, independent_rows=False), plan)[0]
        written.refer_to(small)
        graphs[file := graph_path(path, len(parts))] = to_bytes(small)
        parts.append(p.Graph(file.name, is_light))
    files = {program_path(path): p.to_json(p.FusedModel(tuple(parts), output_names(model))).encode(), **graphs}
    for file, content in files.items():
        file.write_bytes(content)
    layers = sum(isinstance(item, p.Attention) for item in operations)
    return Fusing(tuple(files), layers, all_layers, "; ".join(dict.fromkeys(carved.refusals)))


def why_not_fusable(graph: ir.Model, settings: Settings) -> str:
    if settings.target is not CPU or not quantizes_activations(settings) or settings.precision.half:
        return "the kernels are for int8 files of the cpu target"
    if has_cache(graph := _without_decoder(graph)):
        return "it generates a token at a time"
    if not any(kind(node) == ATTENTION for node in graph.graph):
        return "it has no transformer layers"
    return "" if settings.symmetric else "the kernels take symmetric weights"


def _with_formats_of_tables(plan: Plan, weights: Sequence[Weight], settings: Settings) -> Plan:
    """Fix each embedding table's format, so that a subgraph without the tied matmul can still read the file's bytes."""
    return plan | {
        weight.name: dataclasses.replace(choice, format=find_scheme(choice.scheme).format(weight, settings))
        for weight in weights
        if weight.has(Role.LOOKUP) and (choice := plan[weight.name]).scheme and choice.scheme != STATIC
    }


def _without_decoder(graph: ir.Model) -> ir.Model:
    """Copy `graph`, keeping only the encoder of an encoder-decoder. Decoding is memory-bound, so fusing cannot help."""
    return apart(graph)[0] if has_two_parts(graph) else graph.clone()


def _parts(model: ir.Model, carved: Carved) -> Iterator[ir.Model | p.Program]:
    """Yield ONNX subgraphs and programs in order. Each node runs as late as it can; constant nodes are duplicated."""
    varying = set(model.graph.inputs)
    for node in model.graph:
        if not varying.isdisjoint(reads(node)):
            varying.update(node.outputs)
    programs = [node for node in model.graph if node in carved.programs]
    known, wanted = set(model.graph.inputs), list[tuple[set[ir.Value], set[ir.Value], set[ir.Value]]]()
    for program in (*programs, None):
        targets = set(operands(program) if program else model.graph.outputs)
        needed = upstream(targets, stop=known.__contains__)
        made = {value for own in needed - known if (maker := own.producer()) for value in maker.outputs}
        wanted.append((needed & known, made, targets - known))
        known |= (made & varying) | set(program.outputs if program else ())
    for number, ((given, made, targets), program) in enumerate(zip(wanted, (*programs, None), strict=True)):
        later = {value for own, *_ in wanted[number + 1 :] for value in own}
        if outputs := targets | (made & later):
            yield _part(model, given if number else model.graph.inputs, outputs, carved)
        if program:
            yield carved.programs[program]


def _part(model: ir.Model, inputs: Collection[ir.Value], outputs: Collection[ir.Value], carved: Carved) -> ir.Model:
    part = model.clone()
    graph, copies = part.graph, ir.convenience.create_value_mapping(part.graph)
    names = {value.name or "": value for value in inputs}
    graph.outputs[:] = [copies[name] for name in sorted(value.name or "" for value in outputs)]
    for name in sorted(names.keys() - {value.name for value in graph.inputs}):
        shape, old = carved.shape_of(names[name]), copies[name]
        lengths = None if shape is None else ir.Shape([dim if isinstance(dim, int) else None for dim in shape])
        graph.inputs.append(given := ir.Value(name=name, type=old.type, shape=lengths))
        old.name = f"{name}.given"
        old.replace_all_uses_with(given)
    for value in (value for value in graph.outputs if value.producer() is not None):
        value.shape = None
    sort_and_prune(part)
    for value in [value for value in graph.inputs if value.name not in names and not is_used(value)]:
        graph.inputs.remove(value)
    return part
