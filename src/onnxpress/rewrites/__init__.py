"""Graph rewrites that preserve a model's outputs, and the lowering to a target's operators that follows them."""

from __future__ import annotations

from onnxpress.rewrites import (
    attention,
    batch_norm,
    cache,
    causality,
    cleanup,
    gelu,
    grouped_heads,
    merged_linears,
    norms,
    padding,
    rotary,
    row_pruning,
    scales,
    shared_prefixes,
)

# Rewrites run in the order listed. The first group produces one canonical form of the graph for lossy steps to work on.
CANONICALISING = (
    cleanup.REWRITE,
    batch_norm.REWRITE,
    norms.REWRITE,
    gelu.REWRITE,
    attention.REWRITE,
    grouped_heads.REWRITE,
    rotary.REWRITE,
    scales.REWRITE,
    cache.REWRITE,
    row_pruning.REWRITE,
)
# Linear layers merge last, once it is settled which rows each of them computes.
PACKING = (padding.REWRITE, causality.REWRITE, shared_prefixes.REWRITE, merged_linears.REWRITE)
REWRITES = (*CANONICALISING, *PACKING)
