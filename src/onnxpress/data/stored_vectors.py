"""Read the user's stored vectors for the documents of a corpus."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from onnxpress.errors import OnnxpressError, first_line
from onnxpress.runtime.sample import Corpus
from onnxpress.runtime.tensors import Array


def read_stored_vectors(path: Path, corpus: Corpus) -> Array:
    """Read the corpus's vectors from a memory-mapped .npy file, which has a row for each document row of the data."""
    try:
        stored = np.lib.format.open_memmap(path, "r")
    except (OSError, ValueError, EOFError) as error:
        raise OnnxpressError(
            f"Cannot read {path} as a .npy file ({first_line(error)}). Write it with numpy.save."
        ) from None
    if stored.ndim != 2 or stored.dtype.kind not in "fi" or len(stored) != corpus.all_rows:
        raise OnnxpressError(
            f"{path.name} holds {stored.dtype.name} in the shape {list(stored.shape)}. --vectors takes numbers, "
            f"with one row for each of the data's {corpus.all_rows:,} rows of documents, in the same order."
        )
    vectors = np.array(stored[list(corpus.rows)], np.float32)
    if not np.isfinite(vectors).all():
        raise OnnxpressError(f"{path.name} holds NaN or infinity for some documents. Give a vector for each.")
    return vectors
