"""The first parameter of every kernel."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from onnxpress.runtime.fused.kernels.code import Code, Value


@dataclass(frozen=True)
class Share:
    """A call covers `rows` rows, and does one of `parts` equal parts of their work. The kernel chooses the cut."""

    code: Code
    rows: Value
    part: Value
    parts: Value

    def bounds(self, count: Value) -> tuple[Value, Value]:
        return count * self.part // self.parts, count * (self.part + 1) // self.parts

    def of(self, count: Value) -> Iterator[Value]:
        """A loop over this part's numbers below `count`."""
        return self.code.loop(*self.bounds(count))
