"""Find which layers' quantization the answers feel, in whatever time there is.

Small errors add up, so a stretch of layers is measured by quantizing it alone. The stretch with the most error is
halved first. Where time ends, the layers that matter are known one by one, and the others by the stretch.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from onnxpress.quantization.plan import Choice, Plan

Stretch = tuple[str, ...]
_FIRST_STRETCHES = 6


@dataclass(frozen=True)
class Sensitivity:
    errors: dict[str, float]  # each weight's part of the answers' squared error, in no particular unit
    measured_alone: int


def find_sensitivity(
    plan: Plan,
    suspects: Sequence[str],
    layer_db: Mapping[str, float],
    db: Callable[[Plan], float],
    has_time: Callable[[], bool],
) -> Sensitivity:
    """`suspects` are the quantized weights in the graph's order. Within a stretch, `layer_db` shares the error out."""
    least = max(layer_db.values(), default=0)  # a table's own error is not measured, and is usually small
    own = {name: 10 ** (-layer_db.get(name, least) / 10) for name in suspects}
    errors, alone = {tuple(suspects): 1.0}, 0
    while has_time() and (longer := [stretch for stretch in errors if len(stretch) > 1]):
        worst = max(longer, key=errors.__getitem__)
        del errors[worst]
        for part in _parts(worst, 2 if errors else _FIRST_STRETCHES):
            errors[part] = 10 ** (-db({name: plan[name] if name in part else Choice(None) for name in plan}) / 10)
            alone += len(part) == 1
    shares = {
        name: error * own[name] / sum(map(own.__getitem__, part)) for part, error in errors.items() for name in part
    }
    return Sensitivity(shares, len(suspects) if len(suspects) == 1 else alone)


def _parts(stretch: Stretch, count: int) -> list[Stretch]:
    ends = [len(stretch) * number // count for number in range(count + 1)]
    return [stretch[start:stop] for start, stop in itertools.pairwise(ends) if stop > start]
