"""Read the shape assumptions of a trace from torch's guards, which it records whenever Python code tests a shape."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from traceback import FrameSummary
from typing import Any

import torch

from onnxpress.errors import OnnxpressError
from onnxpress.export.source import LARGEST_TRIED, Assumption
from onnxpress.export.tracing.user_lines import at_line, is_torchs
from onnxpress.graph.ports import InputSpec
from onnxpress.runtime.shape_limits import SIZE, Expression, ShapeLimit
from onnxpress.runtime.tensors import Array

_LARGEST_SIZE = 2**31 - 2  # torch's own guards against overflow start above this


def refuse_frozen_axes(traced: torch.export.ExportedProgram, inputs: Sequence[InputSpec]) -> None:
    for spec, axis, size in _free_axes(traced, inputs):
        if isinstance(size, torch.SymInt) and not size.node.expr.is_number:
            continue
        guards = [guard for guard in _guards(traced) if guard.expr.is_Equality and int(size) in guard.expr.args]
        line = _line(guards[0]) if guards else None
        raise OnnxpressError(
            f"Tracing froze {spec.shape[axis]} (axis {axis} of {spec.name}) at {int(size)}"
            f"{at_line(line, quoted=True)}, as int(), len() or a Python loop over a shape does. In a module of your "
            "own, use the size as it comes from .shape, or name the axes that are free with --dynamic-axes."
        )


def assumptions_of(
    traced: torch.export.ExportedProgram, inputs: Sequence[InputSpec], example: Mapping[str, Array]
) -> list[Assumption]:
    axes = list(_free_axes(traced, inputs))
    names = {size.node._expr: str(spec.shape[axis]) for spec, axis, size in axes}
    sizes = {str(spec.shape[axis]): example[spec.name].shape[axis] for spec, axis, _ in axes}
    places = {size.node._expr: [SIZE, spec.name, axis] for spec, axis, size in axes}
    found: dict[object, Assumption] = {}
    for guard in _guards(traced):
        line, condition = _line(guard), guard.expr
        if line is None or is_torchs(line.filename) or not condition.free_symbols <= names.keys():
            continue
        if broken := _breaking_sizes(condition, names, sizes):
            text = condition.xreplace({symbol: type(symbol)(name) for symbol, name in names.items()})
            description = f"tracing followed a Python branch{at_line(line)}, so the graph holds only where {text}"
            limit = ShapeLimit(str(text), _expression(condition, places))
            found.setdefault(str(text), Assumption(description, broken, limit))
            # Just past a threshold the two branches may hardly differ, as a mean over one more token does not.
            farther = {
                name: size if size == sizes[name] else min(3 * size, LARGEST_TRIED) for name, size in broken.items()
            }
            if not _holds(condition, names, farther):
                found.setdefault((str(text), "farther"), Assumption(description, farther))
    # torch assumes that a dynamic size is never 1, and records no guard for that.
    for name in sizes:
        broken = {**sizes, name: 1}
        description = f"tracing takes it that {name} is never 1, so look for a squeeze() or a branch on that size"
        found.setdefault(name, Assumption(description, broken))
    return list(found.values())


def _expression(term: Any, places: Mapping[Any, Expression]) -> Expression:
    """Convert a SymPy term to plain data. An operator that the runtime lacks keeps its name, for `is_known` to find."""
    if term.is_Integer:
        return int(term)
    if term.is_Symbol:
        return places[term]
    if term.is_Pow and term.exp.is_Integer and term.exp > 0:
        return ["Mul", *[_expression(term.base, places)] * int(term.exp)]
    name = {"PythonMod": "Mod", "CleanDiv": "FloorDiv"}.get(type(term).__name__, type(term).__name__)
    return [name, *(_expression(operand, places) for operand in term.args)]


def _breaking_sizes(condition: Any, names: Mapping[Any, str], sizes: Mapping[str, int]) -> dict[str, int] | None:
    """Return `sizes` with one axis set to the smallest size tried that makes `condition` false, or None."""
    numbers = {abs(int(atom)) for atom in condition.atoms() if atom.is_Integer} | set(sizes.values())
    numbers |= {number // size for number in numbers for size in sizes.values()}  # for a limit on a product
    numbers |= {2 * max(numbers), _LARGEST_SIZE - 1}  # for any other limit
    nearby = {number + step for number in numbers for step in (-1, 0, 1) if 1 < number + step <= _LARGEST_SIZE}
    for size in sorted(nearby):
        for name in sorted({names[symbol] for symbol in condition.free_symbols}):
            changed = {**sizes, name: size}
            if not _holds(condition, names, changed):
                return changed
    return None


def _holds(condition: Any, names: Mapping[Any, str], sizes: Mapping[str, int]) -> bool:
    return bool(condition.subs({symbol: sizes[names[symbol]] for symbol in condition.free_symbols}))


def _free_axes(
    traced: torch.export.ExportedProgram, inputs: Sequence[InputSpec]
) -> Iterator[tuple[InputSpec, int, Any]]:
    for spec, tensor in zip(inputs, _fake_inputs(traced), strict=True):
        yield from ((spec, axis, tensor.shape[axis]) for axis, dim in enumerate(spec.shape) if isinstance(dim, str))


def _fake_inputs(traced: torch.export.ExportedProgram) -> list[Any]:
    names = set(traced.graph_signature.user_inputs)
    return [node.meta["val"] for node in traced.graph.nodes if node.op == "placeholder" and node.name in names]


def _guards(traced: torch.export.ExportedProgram) -> list[Any]:
    return [guard for tensor in _fake_inputs(traced)[:1] for guard in tensor.fake_mode.shape_env.guards]


def _line(guard: Any) -> FrameSummary | None:
    place = guard.sloc.framework_loc
    return place if isinstance(place, FrameSummary) else None
