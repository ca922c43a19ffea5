"""`Share`, the first parameter of every kernel, says which part of a call's work one thread does."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from onnxpress.runtime.fused.kernels.code import Code, Value


@dataclass(frozen=True)
class Share:
    """Part number `part` of `parts` equal parts of a call over `rows` rows. The kernel chooses the axis to split."""

    code: Code
    rows: Value
    part: Value
    parts: Value

    def bounds(self, count: Value) -> tuple[Value, Value]:
        return count * self.part // self.parts, count * (self.part + 1) // self.parts

    def of(self, count: Value) -> Iterator[Value]:
        """Emit a loop over this part's slice of `range(count)`."""
        return self.code.loop(*self.bounds(count))
