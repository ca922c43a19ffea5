"""Learn what an attention bias does with padding by running it.

Exporters build masks in dozens of ways. The nodes that do it are few and read no weights, so instead of matching
each spelling we feed them masks of our own and look at what comes out.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxpress.errors import OnnxpressError
from onnxpress.graph.dims import Shape
from onnxpress.graph.edit import constant, kind, made_by, stored_tensor, subgraphs
from onnxpress.graph.extract import extract, upstream
from onnxpress.graph.operators import ATTENTION
from onnxpress.graph.shapes import Shapes
from onnxpress.graph.tensors import Array
from onnxpress.rewrites.rewrite import Evaluate

HIDDEN = -5000.0  # a bias below this leaves a key no weight
_SHORT_LENGTHS = (4, 13)
_LONGEST_PROBE = 4096


@dataclass(frozen=True)
class PaddingMask:
    """The bias hides every key at which `source`, of shape [batch, length], equals `padding`."""

    source: ir.Value
    padding: int
    nothing_else: bool  # and it is zero at all other keys


def padding_mask(model: ir.Model, shapes: Shapes, bias: ir.Value, evaluate: Evaluate) -> PaddingMask | None:
    source = _source(bias, shapes)
    shape = shapes.of(source)
    if source is None or shape is None or source.dtype is None:
        return None
    part = extract(model, [bias], given=[source])
    by_name = {value.name: value for value in (*model.graph.inputs, source)}
    inputs = [by_name[value.name] for value in part.graph.inputs]

    def probe(padding: int, length: int) -> tuple[bool, bool]:
        """Whether padded keys are hidden, and whether real ones are untouched."""
        sizes = dict(zip(shape, (5, length), strict=True))
        feed = {value.name or "": _zeros(value, shapes.of(value) or (), sizes) for value in inputs}
        real = _some_masks(*feed[source.name or ""].shape)
        feed[source.name or ""] += np.where(real, 1 - padding, padding).astype(feed[source.name or ""].dtype)
        try:
            values, keys = np.broadcast_arrays(evaluate(part, feed)[0], real[:, None, None, :])
        except (OnnxpressError, ValueError):
            return False, False  # it needs inputs that we cannot make up, so it stays an opaque bias
        return bool((values[~keys] < HIDDEN).all()), bool((values[keys] == 0).all())

    for padding in (0, 1):
        results = [probe(padding, length) for length in _SHORT_LENGTHS]
        if all(hides for hides, _ in results):
            reach = _reach(bias, source)
            plain = reach is not None and all(untouched for _, untouched in results)
            if plain and reach and reach > _SHORT_LENGTHS[-1]:
                plain = probe(padding, reach)[1]
            return PaddingMask(source, padding, plain)
    return None


def _content_behind(value: ir.Value) -> set[ir.Value]:
    return upstream([value], stop=lambda source: made_by(source, "Shape") is not None)


def _source(bias: ir.Value, shapes: Shapes) -> ir.Value | None:
    """The one [batch, length] value that the bias depends on, apart from shapes and constants."""
    nodes = [node for value in upstream([bias]) if (node := value.producer()) is not None]
    if any(kind(node) in (ATTENTION, "Softmax") or node.domain or any(subgraphs(node)) for node in nodes):
        return None

    def is_flags(value: ir.Value) -> bool:
        return value.dtype == ir.DataType.BOOL and shapes.rank(value) == 2 and len(_inputs_behind(value)) > 0

    inputs = _inputs_behind(bias)
    if len(inputs) == 1 and shapes.rank(inputs[0]) == 2 and not _is_indices(inputs[0]):
        return inputs[0]
    # A mask made from token ids: start from the comparison's result, since ids hold more than zeros and ones.
    behind = upstream([bias], stop=lambda value: is_flags(value) or made_by(value, "Shape") is not None)
    ends = [value for value in behind if value.is_graph_input() or is_flags(value)]
    return ends[0] if len(ends) == 1 and is_flags(ends[0]) else None


def _inputs_behind(value: ir.Value) -> list[ir.Value]:
    return [source for source in _content_behind(value) if source.is_graph_input()]


def _is_indices(value: ir.Value) -> bool:
    return any(
        (kind(node) == "Gather" and index == 1) or (kind(node) in ("Cast", "Reshape") and _is_indices(node.outputs[0]))
        for node, index in value.uses()
        if index == 0 or kind(node) == "Gather"
    )


def _reach(bias: ir.Value, source: ir.Value) -> int | None:
    """A length at which any window or block in the mask would show, or None if none is short enough to try.

    Its size has to be among the constants.
    """
    largest = 0.0
    for value in _content_behind(bias) - upstream([source]):
        if stored_tensor(value) is None:
            continue
        numbers = constant(value, 8)
        if numbers is None:
            return None
        sizes = np.abs(numbers.astype(np.float64))
        is_fill = value.dtype is not None and value.dtype.is_floating_point()
        largest = max(largest, sizes[sizes < (-HIDDEN if is_fill else 2**31 - 1)].max(initial=0))
    return int(2 * largest + 3) if 2 * largest <= _LONGEST_PROBE else None


def _zeros(value: ir.Value, shape: Shape, sizes: dict[object, int]) -> Array:
    lengths = [dim if isinstance(dim, int) else sizes.get(dim, 3) for dim in shape]
    return np.zeros(lengths, (value.dtype or ir.DataType.FLOAT).numpy())


def _some_masks(rows: int, length: int) -> Array:
    """Holes, no padding, padding on the right and on the left, and more holes."""
    positions = np.arange(length)
    kinds = [positions % 3 != 1, positions >= 0, positions < 2, positions >= length - 2, positions % 2 == 1]
    return np.stack([kinds[row % len(kinds)] for row in range(rows)])
