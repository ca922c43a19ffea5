"""Make a graph take a trimmed vocabulary's ids, and drop the other rows of its token table."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxpress.errors import OnnxpressError
from onnxpress.graph.edit import RESHAPES, Builder, attribute, kind, operand, sort_and_prune, stored_tensor, weight_of
from onnxpress.graph.tensors import Chunked, View
from onnxpress.runtime.tensors import Array

_MOVES = (*RESHAPES, "Cast", "Identity", "GatherND")  # these pass ids on unchanged


class _SomeRows(View):
    """The rows of `base` at sorted `indices`. It reads a band at a time, so a streamed table is never held whole."""

    def __init__(self, base: Chunked, indices: Array) -> None:
        super().__init__(base, base.dtype, (len(indices), base.width))
        self._indices = indices

    def _tile(self, rows: slice, columns: slice) -> Array:
        wanted, height = self._indices[rows], self.base.band_height
        bands = np.split(wanted, np.flatnonzero(np.diff(wanted // height)) + 1)
        return np.concatenate([self.base.read(slice(at[0], at[-1] + 1), columns)[at - at[0]] for at in bands])


def trim_table(model: ir.Model, old_ids: Array) -> None:
    """Trim `model`'s token table in place. `old_ids` maps each id of the trimmed vocabulary to its original id."""
    lookups, others = _readers(next(value for value in model.graph.inputs if value.name == "input_ids"))
    tables = {operand(node, 0) for node in lookups}
    if not tables or not all(_is_lookup(node) and index == 0 for table in tables for node, index in table.uses()):
        raise OnnxpressError(
            "This model has no token table that is only looked up, so nothing can be trimmed. Leave out "
            "--trim-vocabulary."
        )
    build, new_ids = Builder(model), np.zeros(old_ids[-1] + 1, np.int64)
    new_ids[old_ids] = np.arange(len(old_ids))

    def translate(node: ir.Node, index: int, by: ir.Value) -> None:
        ids = operand(node, index)
        node.replace_input_with(index, build.cast(build.op("Gather", by, ids), ids.dtype or ir.DataType.INT64))

    # A graph may compare ids with a constant, as RoBERTa does to number its positions. Such nodes get the old ids.
    to_old, to_new = build.weight("old_token_ids", old_ids.astype(np.int32)), build.weight("new_token_ids", new_ids)
    for node, index in others:
        translate(node, index, to_old)
    for table in tables:
        for node in (node for node in table.consumers() if node not in lookups):  # as in the decoder of BART
            translate(node, 1, to_new)
        rows = _SomeRows(whole := weight_of(table), old_ids[old_ids < whole.height])
        table.const_value, table.shape = rows, rows.shape
    sort_and_prune(model)


def _is_lookup(node: ir.Node) -> bool:
    table = stored_tensor(node.inputs[0]) if kind(node) == "Gather" else None
    return table is not None and len(table.shape) == 2 and attribute(node, "axis", 0) == 0


def _readers(ids: ir.Value) -> tuple[list[ir.Node], list[tuple[ir.Node, int]]]:
    """Return the nodes that look `ids` up in a table, and the other nodes that read their values."""
    lookups, others = list[ir.Node](), list[tuple[ir.Node, int]]()
    for node, index in ids.uses():
        if kind(node) in _MOVES and index == 0:
            further = _readers(node.outputs[0])
            lookups, others = lookups + further[0], others + further[1]
        elif _is_lookup(node):
            lookups.append(node)
        elif kind(node) not in ("Shape", "Size"):
            others.append((node, index))
    return lookups, others
