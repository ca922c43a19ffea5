"""Read the input arrays of one model call from an .npz file."""

from __future__ import annotations

from pathlib import Path

import numpy as np

from onnxpress.errors import OnnxpressError, first_line
from onnxpress.runtime.tensors import Array


def read_arrays(path: Path) -> dict[str, Array]:
    try:
        with np.load(path.expanduser(), allow_pickle=False) as arrays:
            return dict(arrays)
    except Exception as error:  # NumPy and zipfile fail in many ways
        cause = error.strerror if isinstance(error, OSError) else first_line(error)
        raise OnnxpressError(
            f"Cannot read {path} as an .npz file ({cause}). Write it with numpy.savez, with an array named after "
            "each of the model's inputs."
        ) from error
