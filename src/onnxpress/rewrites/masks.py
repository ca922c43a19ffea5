"""Learn what an attention bias does with padding by running it.

Exporters build masks in dozens of ways. The nodes that do it are few and read no weights, so instead of matching
each spelling we feed them masks of our own and look at what comes out.
"""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxpress.errors import OnnxpressError
from onnxpress.graph.dims import Dim, Shape
from onnxpress.graph.edit import constant, kind, made_by, stored_tensor, subgraphs
from onnxpress.graph.extract import content_behind, extract, inputs_behind, upstream
from onnxpress.graph.operators import ATTENTION
from onnxpress.graph.shapes import Shapes
from onnxpress.graph.tensors import Array
from onnxpress.rewrites.rewrite import Evaluate

HIDDEN = -5000.0  # a bias below this leaves a key no weight
_SHORT_LENGTHS = (4, 13)
_LONGEST_PROBE = 4096
MASK_KINDS = 5


@dataclass(frozen=True)
class PaddingMask:
    """The bias hides every key at which `source`, of shape [batch, length], equals `padding`."""

    source: ir.Value
    padding: int
    nothing_else: bool  # and it is zero at all other keys
    hides_queries: bool  # except that a padded query sees no key at all


def padding_mask(model: ir.Model, shapes: Shapes, evaluate: Evaluate, bias: ir.Value) -> PaddingMask | None:
    source = _source(bias, shapes)
    if source is None or source.dtype is None:
        return None
    probe = _Probe(model, shapes, evaluate, bias, source)
    # A mask of floats may weigh its keys. Whatever is not zero will count as one, so a half is tried as well.
    ones = (1, 0.5) if source.dtype.is_floating_point() else (1,)
    for padding in (0, 1):
        results = [probe.run(length, padding, one) for length in _SHORT_LENGTHS for one in ones]
        if all(values is not None and (values[~keys] < HIDDEN).all() for values, keys in results):
            reach = 0 if isinstance((shapes.of(source) or ())[1], int) else reach_of(bias, source)
            blinds = all(_hides_queries(*result) for result in results)
            plain = reach is not None and all(_untouched(*result, blinds) for result in results)
            if plain and reach and reach > _SHORT_LENGTHS[-1]:
                plain = _untouched(*probe.run(reach, padding, turns=1), blinds)
            return PaddingMask(source, padding, plain, blinds)
    return None


def leaves_a_key(model: ir.Model, shapes: Shapes, evaluate: Evaluate, bias: ir.Value, mask: PaddingMask | None) -> bool:
    """Whether the bias is sure to be finite where a real token looks at itself, or else at every real key."""
    source = _source(bias, shapes)
    if not can_probe(bias) or (inputs_behind(bias) and (mask is None or source is not mask.source)):
        return False
    probe = _Probe(model, shapes, evaluate, bias, source)
    for length in _SHORT_LENGTHS:
        values, keys = probe.run(length, mask.padding if mask else 0)
        if values is None:
            return False
        if values.shape[-2] == values.shape[-1]:
            keys = keys & np.eye(values.shape[-1], dtype=bool)
        if not np.isfinite(values[keys]).all():
            return False
    return True


class _Probe:
    """Runs the nodes that make `bias`, with masks of our own in place of `source`."""

    def __init__(
        self, model: ir.Model, shapes: Shapes, evaluate: Evaluate, bias: ir.Value, source: ir.Value | None
    ) -> None:
        given = [] if source is None else [source]
        self._part, self._evaluate, self._shapes, self._source = extract(model, [bias], given), evaluate, shapes, source
        by_name = {value.name: value for value in (*model.graph.inputs, *given)}
        self._inputs = [by_name[value.name] for value in self._part.graph.inputs]

    def run(self, length: int, padding: int, one: float = 1, turns: int = MASK_KINDS) -> tuple[Array | None, Array]:
        """The bias, and which of its elements belong to real keys. None if it needs inputs that we cannot make up."""
        sizes = dict(zip(self._shapes.of(self._source) or (), (MASK_KINDS, length), strict=False))
        feed = {value.name or "": _zeros(value, self._shapes.of(value) or (), sizes) for value in self._inputs}
        try:
            if self._source is None:
                values = self._evaluate(self._part, feed)[0]
                return values, np.ones(values.shape, bool)
            name = self._source.name or ""
            rows, length = feed[name].shape
            results = []
            for first in range(0, turns, rows):  # a small fixed batch takes the masks in turns
                real = some_masks(range(first, first + rows), length)
                feed[name] = (one * (real != padding)).astype(feed[name].dtype)
                results.append(np.broadcast_arrays(self._evaluate(self._part, feed)[0], real[:, None, None, :]))
        except (OnnxpressError, ValueError):
            return None, np.zeros(0, bool)
        return np.concatenate([values for values, _ in results]), np.concatenate([keys for _, keys in results])


def _hides_queries(values: Array | None, keys: Array) -> bool:
    if values is None or values.shape[-2] != values.shape[-1] or keys.all():
        return False
    return bool((values[~keys.swapaxes(-1, -2)] < HIDDEN).all())


def _untouched(values: Array | None, keys: Array, at_real_queries: bool) -> bool:
    return values is not None and not values[keys & keys.swapaxes(-1, -2) if at_real_queries else keys].any()


def can_probe(bias: ir.Value) -> bool:
    nodes = [node for value in upstream([bias]) if (node := value.producer()) is not None]
    return not any(kind(node) in (ATTENTION, "Softmax") or node.domain or any(subgraphs(node)) for node in nodes)


def _source(bias: ir.Value, shapes: Shapes) -> ir.Value | None:
    """The one [batch, length] value that the bias depends on, apart from shapes and constants."""
    if not can_probe(bias):
        return None

    def is_flags(value: ir.Value) -> bool:
        return value.dtype == ir.DataType.BOOL and shapes.rank(value) == 2 and len(inputs_behind(value)) > 0

    inputs = inputs_behind(bias)
    if len(inputs) == 1 and shapes.rank(inputs[0]) == 2 and not _is_indices(inputs[0]):
        return inputs[0]
    # A mask made from token ids: start from the comparison's result, since ids hold more than zeros and ones.
    behind = upstream([bias], stop=lambda value: is_flags(value) or made_by(value, "Shape") is not None)
    ends = [value for value in behind if value.is_graph_input() or is_flags(value)]
    return ends[0] if len(ends) == 1 and is_flags(ends[0]) else None


def _is_indices(value: ir.Value) -> bool:
    return any(
        (kind(node) == "Gather" and index == 1) or (kind(node) in ("Cast", "Reshape") and _is_indices(node.outputs[0]))
        for node, index in value.uses()
        if index == 0 or kind(node) == "Gather"
    )


def reach_of(bias: ir.Value, source: ir.Value) -> int | None:
    """A length at which any window or block in the mask would show, or None if none is short enough to try.

    Its size has to be among the constants.
    """
    largest = 0.0
    for value in content_behind(bias) - upstream([source]):
        if stored_tensor(value) is None:
            continue
        numbers = constant(value, 8)
        if numbers is None:
            return None
        sizes = np.abs(numbers.astype(np.float64))
        is_fill = value.dtype is not None and value.dtype.is_floating_point()
        largest = max(largest, sizes[sizes < (-HIDDEN if is_fill else 2**31 - 1)].max(initial=0))
    return int(2 * largest + 3) if 2 * largest <= _LONGEST_PROBE else None


def _zeros(value: ir.Value, shape: Shape, sizes: dict[Dim, int]) -> Array:
    lengths = [dim if isinstance(dim, int) else sizes.get(dim, 3) for dim in shape]
    return np.zeros(lengths, (value.dtype or ir.DataType.FLOAT).numpy())


def some_masks(rows: range, length: int) -> Array:
    """Holes, no padding, padding on the right and on the left, and more holes."""
    positions = np.arange(length)
    kinds = [positions % 3 != 1, positions >= 0, positions < 2, positions >= length - 2, positions % 2 == 1]
    return np.stack([kinds[row % len(kinds)] for row in rows])
