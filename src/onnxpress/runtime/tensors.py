"""Types for named arrays and for the engines that run on them, and the SQNR between two sets of arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import numpy as np
import numpy.typing as npt

from onnxpress.results import EXACT_DB

Array = npt.NDArray[Any]
Tensors = Mapping[str, Array]  # by input or output name
Runner = Callable[[Tensors], Tensors]  # a model in any engine, PyTorch included


class TensorType(NamedTuple):
    dtype: np.dtype[np.generic] | None  # None for a sequence or a map
    shape: tuple[int | str | None, ...]


class Engine(Protocol):
    """A runnable ONNX file, opened in this process, in a subprocess or in a browser."""

    @property
    def inputs(self) -> Mapping[str, TensorType]: ...

    def __call__(self, feed: Tensors) -> Tensors: ...


@dataclass(frozen=True, eq=False)
class WrappedEngine:
    """An engine that is made of a function, which usually calls another engine."""

    inputs: Mapping[str, TensorType]
    run: Runner

    def __call__(self, feed: Tensors) -> Tensors:
        return self.run(feed)


OpenFile = Callable[[Path], Engine]


def sqnr(expected: Iterable[Array], actual: Iterable[Array]) -> float:
    """Return the signal-to-quantization-noise ratio in dB. Each 6 dB more halves the error."""
    signal = error = 0.0
    for left, right in zip(expected, actual, strict=True):
        if left.shape != right.shape:
            return -EXACT_DB
        left, right = left.astype(np.float64), right.astype(np.float64)
        counted = np.isfinite(left)  # where the original has no answer there is nothing to match
        if not np.isfinite(right[counted]).all():
            return -EXACT_DB
        signal += float(np.square(left[counted]).sum())
        error += float(np.square(right[counted] - left[counted]).sum())
    return EXACT_DB if not error else float(np.clip(10 * np.log10(max(signal, 1e-300) / error), -EXACT_DB, EXACT_DB))
