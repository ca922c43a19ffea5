"""A source's float graph, with what tracing took for granted on the way to it."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import onnx_ir as ir


@dataclass(frozen=True)
class Assumption:
    """Something about shapes that was true of the traced example."""

    description: str
    broken_at: Mapping[str, int]  # a size for each free axis, at which it does not hold


@dataclass(frozen=True)
class Export:
    graph: ir.Model
    assumptions: Callable[[], Sequence[Assumption]] = tuple  # worked out on demand, since that is symbolic algebra
