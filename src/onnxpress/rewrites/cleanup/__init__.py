"""Constant folding and simplification, repeated until the graph stops changing."""

from __future__ import annotations

import onnx_ir as ir

from onnxpress.rewrites.cleanup.constants import fold_constants
from onnxpress.rewrites.cleanup.einsums import plain_einsums
from onnxpress.rewrites.cleanup.lengths import settle_lengths
from onnxpress.rewrites.cleanup.no_ops import drop_no_ops, eliminate_common_subexpressions
from onnxpress.rewrites.cleanup.plain_matmuls import plain_matmuls
from onnxpress.rewrites.cleanup.qkv_slices import slice_parts, slice_sequences, split_parts
from onnxpress.rewrites.cleanup.views import merge_views, undo_flattening
from onnxpress.rewrites.rewrite import Context, Outcome, Rewrite

_MAX_ROUNDS = 12


def clean(model: ir.Model, context: Context) -> Outcome:
    before = len(model.graph)
    for _ in range(_MAX_ROUNDS):
        changes = fold_constants(model, context.evaluate) + drop_no_ops(model) + settle_lengths(model)
        changes += plain_matmuls(model) + undo_flattening(model) + merge_views(model) + slice_sequences(model)
        changes += plain_einsums(model) + slice_parts(model) + split_parts(model)
        eliminate_common_subexpressions(model)
        if not changes:
            break
    return Outcome(max(before - len(model.graph), 0))


REWRITE = Rewrite("cleanup", "redundant nodes", clean)
