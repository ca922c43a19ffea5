"""Symbolic dimensions: named lengths that are known only at run time, and arithmetic on them."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field


@dataclass(frozen=True)
class Symbolic:
    """A dimension that equals `factor` times the product of the named lengths."""

    names: tuple[str, ...]
    factor: int = 1
    # Set if the dimension is known to be (base + offset) // stride. See `strided`.
    formula: tuple[Symbolic, int, int] | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return "*".join([str(self.factor)] * (self.factor != 1) + list(self.names))


Dim = int | Symbolic
Shape = tuple[Dim, ...]


def named(name: str) -> Symbolic:
    return Symbolic((name,))


def _parts(dim: Dim) -> tuple[int, tuple[str, ...]]:
    return (dim, ()) if isinstance(dim, int) else (dim.factor, dim.names)


def _dim(factor: int, names: Iterable[str]) -> Dim:
    names = tuple(sorted(names))
    return Symbolic(names, factor) if names and factor else factor


def product(dims: Iterable[Dim]) -> Dim:
    factor = 1
    names: list[str] = []
    for dim_factor, dim_names in map(_parts, dims):
        factor *= dim_factor
        names += dim_names
    return _dim(factor, names)


def quotient(whole: Dim, part: Dim) -> Dim | None:
    """Return `whole / part` if it is an integer for every value of the symbolic lengths, else None."""
    (top, top_names), (bottom, bottom_names) = _parts(whole), _parts(part)
    if bottom == 0 or top % bottom or Counter(bottom_names) - Counter(top_names):
        return None
    return _dim(top // bottom, (Counter(top_names) - Counter(bottom_names)).elements())


def total(left: Dim, right: Dim) -> Dim:
    if left == 0 or right == 0:
        return left or right
    (a, a_names), (b, b_names) = _parts(left), _parts(right)
    if a_names == b_names:
        return _dim(a + b, a_names)
    name = f"({'+'.join(sorted([str(left), str(right)]))})"  # equal sums get equal names
    length, number = (right, left) if isinstance(left, int) else (left, right)
    if not (isinstance(length, Symbolic) and isinstance(number, int)):
        return named(name)
    if length.formula is None:
        return Symbolic((name,), formula=(length, number, 1))
    base, offset, stride = length.formula
    return floor_quotient(total(base, offset + number * stride), stride)


def strided(dim: Symbolic) -> tuple[Symbolic, int, int]:
    """Return `dim` as (base + offset) // stride, the form that a length has after any chain of convolutions."""
    return dim.formula or (dim, 0, 1)


def floor_quotient(whole: Dim, divisor: int) -> Dim:
    """Return `whole // divisor`, for a positive divisor. Nested quotients collapse, so equal ones get equal names."""
    if isinstance(whole, int):
        return whole // divisor
    if divisor == 1:
        return whole
    base, offset, stride = strided(whole)
    return Symbolic((f"(({base}+{offset})//{stride * divisor})",), formula=(base, offset, stride * divisor))


def is_length(dim: Dim) -> bool:
    """Whether `dim` is provably non-negative. A product of input lengths is; a sum or an unknown may not be."""
    return dim >= 0 if isinstance(dim, int) else dim.factor > 0 and not any(name[0] in "(?" for name in dim.names)


def broadcast(shapes: Iterable[Shape]) -> Shape:
    shapes = list(shapes)
    rank = max(map(len, shapes), default=0)
    result: list[Dim] = []
    for dims in zip(*[(1,) * (rank - len(shape)) + shape for shape in shapes], strict=True):
        distinct = set(dims) - {1}
        fixed = [dim for dim in distinct if isinstance(dim, int)]
        if len(distinct) > 1 and not fixed:
            result.append(named(f"max({','.join(sorted(map(str, distinct)))})"))
        else:
            result.append(fixed[0] if fixed else next(iter(distinct), 1))
    return tuple(result)


def reshape_target(source: Shape | None, wanted: Shape) -> list[int] | None:
    """Return a constant Reshape target from `source` to `wanted`, if any. 0 copies a length, and -1 infers one."""
    target = [
        dim if isinstance(dim, int) else 0 if source and axis < len(source) and source[axis] == dim else -1
        for axis, dim in enumerate(wanted)
    ]
    return target if target.count(-1) <= 1 and 0 not in wanted else None
