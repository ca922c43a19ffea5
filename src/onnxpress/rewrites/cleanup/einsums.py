"""Rewrite an Einsum that is one matrix multiplication as a MatMul with reshapes, which later rewrites recognise."""

from __future__ import annotations

import string

import onnx_ir as ir

from onnxpress.graph import dims
from onnxpress.graph.dims import Dim
from onnxpress.graph.edit import Builder, attribute, kind, operands, stored_tensor
from onnxpress.graph.shapes import Shapes
from onnxpress.rewrites.rewrite import replace_nodes
from onnxpress.rewrites.selections import permuted


def plain_einsums(model: ir.Model) -> int:
    nodes = [node for node in model.graph if kind(node) == "Einsum" and len(node.inputs) == 2]
    return replace_nodes(model, nodes, _as_matmul)


def _as_matmul(build: Builder, shapes: Shapes, node: ir.Node) -> ir.Value | None:
    letters = _letters(attribute(node, "equation"), [shapes.rank(value) or 0 for value in node.inputs])
    if letters is None or node.outputs[0].dtype != ir.DataType.FLOAT:
        return None
    *sides, output = letters

    def precedence(side: tuple[ir.Value, str]) -> tuple[bool, int]:
        """Sort a weight to the right, or else the operand whose unshared axes come last in the output."""
        own = [output.find(letter) for letter in side[1] if not all(letter in other for other in sides)]
        return stored_tensor(side[0]) is not None, min(own, default=0)

    (left, first), (right, second) = sorted(zip(operands(node), sides, strict=True), key=precedence)
    batch = [letter for letter in output if letter in first and letter in second]
    rows, columns = ([letter for letter in output if letter not in other] for other in (second, first))
    summed = [letter for letter in first if letter not in output]
    if not (rows and columns and summed) or (batch and len(rows) > 1) or {*summed} != {*second} - {*output}:
        return None
    left_sizes: dict[str, Dim] = dict(zip(first, shapes.of(left) or (), strict=True))
    sizes: dict[str, Dim] = dict(zip(second, shapes.of(right) or (), strict=True))
    if any(left_sizes[letter] != sizes[letter] for letter in summed):  # Einsum would broadcast a length of 1
        return None
    left = permuted(build, left, [first.index(letter) for letter in batch + rows + summed])
    right = permuted(build, right, [second.index(letter) for letter in batch + summed + columns])
    if len(summed) == len(columns) == 1:
        result = build.op("MatMul", left, right)
    else:
        depth, widths = dims.product(sizes[letter] for letter in summed), [sizes[letter] for letter in columns]
        fixed, kept = [width for width in widths if isinstance(width, int)], [0] * len(batch + rows)
        if not isinstance(depth, int) or fixed != widths:
            return None
        left = build.op("Reshape", left, [*kept, depth])
        right = build.op("Reshape", right, [0] * len(batch) + [depth, -1])
        result = build.op("Reshape", build.op("MatMul", left, right), kept + fixed)
    return permuted(build, result, [(batch + rows + columns).index(letter) for letter in output])


def _letters(equation: str, ranks: list[int]) -> list[str] | None:
    """Return the subscripts of both inputs and the output, with "..." expanded. None for a diagonal or no "->"."""
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    sides, spare = inputs.split(","), "".join(letter for letter in string.ascii_letters if letter not in equation)
    counts = [rank - len(side) + len("...") if "..." in side else 0 for side, rank in zip(sides, ranks, strict=True)]
    spare = spare[: max(counts)]
    letters = [side.replace("...", spare[len(spare) - count :]) for side, count in zip(sides, counts, strict=True)]
    if not arrow or any(len({*side}) != rank or len(side) != rank for side, rank in zip(letters, ranks, strict=True)):
        return None
    return [*letters, output.replace("...", spare)]
