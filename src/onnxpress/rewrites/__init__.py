"""Graph rewrites that change no answer, one to a file, and the lowering that follows them."""

from __future__ import annotations

from onnxpress.rewrites import attention, cleanup, gelu, merged_products, norms, padding, row_pruning, scales

# In the order they run. Products merge last, once it is settled which rows each of them computes.
REWRITES = (
    cleanup.REWRITE,
    norms.REWRITE,
    gelu.REWRITE,
    attention.REWRITE,
    scales.REWRITE,
    row_pruning.REWRITE,
    padding.REWRITE,
    merged_products.REWRITE,
)
