"""Constant-propagate shape arithmetic: the contents of small integer tensors, in terms of the inputs' lengths."""

from __future__ import annotations

from collections.abc import Callable

import onnx_ir as ir

from onnxpress.graph import dims
from onnxpress.graph.dims import Dim, Shape
from onnxpress.graph.edit import attribute, kind, operands

Content = tuple[Dim, ...]

_UNCHANGED = ("Identity", "Reshape", "Squeeze", "Unsqueeze", "Flatten")
_ELEMENT_BY_ELEMENT = ("Add", "Sub", "Mul", "Div", "Equal", "Where", "Abs", "Max", "Neg")


def content_of(
    node: ir.Node,
    shape_of: Callable[[ir.Value | None], Shape | None],
    known: Callable[[ir.Value | None], Content | None],
    fresh: Callable[[], Dim],
    is_nonnegative: Callable[[Dim], bool],
) -> Content | None:
    operator = kind(node)
    if operator == "Shape":
        shape = shape_of(node.inputs[0])
        return None if shape is None else shape[attribute(node, "start", 0) : attribute(node, "end")]
    if not node.outputs or node.outputs[0].dtype not in (ir.DataType.INT64, ir.DataType.INT32, ir.DataType.BOOL):
        return None
    inputs = [content for value in operands(node) if (content := known(value)) is not None]
    if not inputs or len(inputs) < len(operands(node)):
        return None
    if operator in _UNCHANGED or (operator == "Cast" and attribute(node, "to") != ir.DataType.BOOL):
        return inputs[0]
    if any(len(shape_of(value) or ()) > 1 for value in node.inputs):
        return None
    if operator == "Concat":
        return tuple(item for content in inputs for item in content)
    if operator in ("Gather", "Slice") and None not in node.inputs[:-1]:  # without axes, the steps would be misread
        return _picked(operator, inputs)
    if operator not in _ELEMENT_BY_ELEMENT:
        return None
    length = max(map(len, inputs))
    if any(len(content) not in (1, length) for content in inputs):
        return None
    rows = zip(*(content * (length // max(len(content), 1)) for content in inputs), strict=True)
    results = [_element(operator, row, is_nonnegative) for row in rows]
    if operator == "Equal" and None in results:
        return None
    return tuple(fresh() if result is None else result for result in results)


def _picked(operator: str, inputs: list[Content]) -> Content | None:
    source, *rest = inputs
    numbers = [[item for item in content if isinstance(item, int)] for content in rest]
    if list(map(len, numbers)) != list(map(len, rest)):
        return None
    if operator == "Gather":
        inside = all(-len(source) <= index < len(source) for index in numbers[0])
        return tuple(source[index] for index in numbers[0]) if inside else None
    return source[numbers[0][0] : numbers[1][0] : numbers[3][0] if len(numbers) > 3 else 1]


def _element(operator: str, row: tuple[Dim, ...], is_nonnegative: Callable[[Dim], bool]) -> Dim | None:
    first, last = row[0], row[-1]
    if operator == "Add":
        return dims.total(first, last)
    if operator == "Sub":
        return dims.total(first, dims.product([-1, last]))
    if operator == "Neg":
        return dims.product([-1, first])
    if operator == "Mul":
        return dims.product(row)
    if operator == "Div":
        exact = dims.quotient(first, last)
        # Div rounds towards zero, which is a floor only for what is not negative.
        if exact is None and isinstance(last, int) and last > 0 and is_nonnegative(first):
            return dims.floor_quotient(first, last)
        return exact
    if operator == "Abs":
        return abs(first) if isinstance(first, int) else first if dims.is_length(first) else None
    if operator == "Where":
        return row[1] if first else last
    if operator == "Max":
        return first if len(set(row)) == 1 else None
    if first == last or (isinstance(first, int) and isinstance(last, int)):
        return int(first == last)
    # Exporters compare a shape with -1 to find the axes to keep, and a real length is never -1.
    return 0 if -1 in row and any(map(dims.is_length, row)) else None
