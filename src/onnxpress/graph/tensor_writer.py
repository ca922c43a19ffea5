"""Write lazy tensors into their places in a file, one band of rows at a time, on several threads.

Every band has a fixed offset and is computed on its own, so the bytes do not depend on the number of threads.
"""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, as_completed
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir

from onnxpress.graph.stored import FileTensor
from onnxpress.graph.tensors import (
    BAND_VALUES,
    Chunked,
    Computation,
    Computed,
    Deferred,
    Reinterpreted,
    Reshaped,
    spans,
)
from onnxpress.runtime.tensors import Array

# A job is large enough that threads mostly work on different weights, and small enough that they can share a huge one.
JOB_VALUES = 1 << 24
COPY_BYTES = 1 << 20

Pieces = Iterator[tuple[int, Array]]  # (file offset, data to write there)


@dataclass(frozen=True)
class Placed:
    tensor: ir.TensorProtocol
    offset: int


@dataclass(frozen=True)
class _Job:
    values: int
    pieces: Pieces  # a generator, so nothing is read or computed until a thread takes the job


def write_tensors(path: Path, placed: Sequence[Placed], threads: int, on_share: Callable[[float], None]) -> None:
    """Write each tensor at its offset in `path`, which exists."""
    jobs = list(_jobs(placed))
    total, done = sum(job.values for job in jobs), 0
    stopping = threading.Event()

    def run(job: _Job) -> int:
        with path.open("r+b") as file:
            for offset, array in job.pieces:
                if stopping.is_set():
                    break
                file.seek(offset)
                file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        return job.values

    with ThreadPoolExecutor(threads) as pool:
        try:
            for future in as_completed([pool.submit(run, job) for job in jobs]):
                done += future.result()
                on_share(done / max(total, 1))
        finally:
            stopping.set()
            pool.shutdown(cancel_futures=True)


def _jobs(placed: Sequence[Placed]) -> Iterator[_Job]:
    results: dict[Computation, list[tuple[Computed, int]]] = {}
    # Write deferred values last: writing their weights has computed them by then, so no thread waits.
    for item in sorted(placed, key=lambda item: isinstance(item.tensor, Deferred)):
        tensor = item.tensor.base if isinstance(item.tensor, Reinterpreted) else item.tensor
        if isinstance(tensor, Computed):
            results.setdefault(tensor.computation, []).append((tensor, item.offset))
        elif isinstance(tensor, FileTensor):
            for span in spans(0, tensor.nbytes, JOB_VALUES):
                yield _Job(span.stop - span.start, _copied(tensor, item.offset, span))
        elif isinstance(tensor, Chunked):
            # Flatten a very wide tensor, because one row of a [1, huge] tensor would load all of it.
            source = Reshaped(tensor, [tensor.size]) if tensor.width > 8 * BAND_VALUES else tensor
            alone = Computation(source, functools.partial(_read, source))
            results[alone] = [(Computed(alone, 0, source.dtype, source.dims), item.offset)]
        else:
            yield _Job(tensor.size, _whole(tensor, item.offset))
    for computation, outputs in results.items():
        source = computation.source
        step = source.band_height * max(1, JOB_VALUES // max(source.band_height * source.width, 1))
        for rows in spans(0, source.height, step):
            yield _Job((rows.stop - rows.start) * source.width, _computed(computation, outputs, rows))


def _read(tensor: Chunked, rows: slice) -> list[Array]:
    return [tensor.read(rows)]


def _whole(tensor: ir.TensorProtocol, offset: int) -> Pieces:
    yield offset, np.frombuffer(tensor.tobytes(), np.uint8)


def _copied(tensor: FileTensor, offset: int, span: slice) -> Pieces:
    for part in spans(span.start, span.stop, COPY_BYTES):
        yield offset + part.start, tensor.read_bytes(part)


def _computed(computation: Computation, outputs: Sequence[tuple[Computed, int]], rows: slice) -> Pieces:
    source = computation.source
    for band in spans(rows.start, rows.stop, source.band_height):
        arrays = computation.compute(band)
        for tensor, offset in outputs:
            array, row_bytes = arrays[tensor.index], tensor.nbytes // source.height
            if array.nbytes != row_bytes * (band.stop - band.start):  # it would overwrite its neighbour unnoticed
                raise AssertionError(f"rows {band} of {tensor!r} came to {array.nbytes} bytes")
            yield offset + band.start * row_bytes, array
