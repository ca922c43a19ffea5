"""Limit the threads of PyTorch and NumPy temporarily."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator

from threadpoolctl import threadpool_limits


@contextlib.contextmanager
def limited_threads(threads: int | None) -> Iterator[None]:
    """Limit PyTorch and BLAS to `threads`, unless that is None. Only libraries already imported are limited."""
    torch = sys.modules.get("torch")  # importing it takes seconds, and an ONNX file is built without it
    with contextlib.ExitStack() as stack:
        if threads and torch:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(threads)
        if threads:
            stack.enter_context(threadpool_limits(threads, user_api="blas"))
        yield
