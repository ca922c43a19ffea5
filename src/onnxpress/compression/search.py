"""Precision fallback: rank layers by sensitivity, and keep in a higher precision as few as the budget needs."""

from __future__ import annotations

import bisect
import itertools
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from onnxpress.compression.calibration import Calibrated
from onnxpress.progress import Progress
from onnxpress.quantization.plan import Choice, Plan
from onnxpress.quantization.qdq import STATIC
from onnxpress.quantization.schemes.weight_only import INT4, INT8_WEIGHTS

Raised = dict[str, str | None]  # the higher-precision scheme of each weight that falls back; None is float

_Raise = tuple[str, str | None]
_RANKING_SHARE = 0.6  # the share of the time limit that ranking may take

Group = tuple[str, ...]
_FIRST_GROUPS = 6


def with_raised(plan: Plan, raised: Mapping[str, str | None]) -> Plan:
    reason = "too sensitive: raised to meet the budget"
    return plan | {name: Choice(scheme, reason) for name, scheme in raised.items()}


@dataclass(frozen=True)
class Found:
    raised: Raised
    good_enough: bool


class FallbackSearch:
    """Ranks the layers once, and can then search for several accuracy targets, all within one time limit."""

    def __init__(
        self,
        base: Calibrated,
        sizes: Mapping[str, int],
        db: Callable[[Plan], float],
        seconds: float,
        progress: Progress,
    ) -> None:
        """Rank the layers. `sizes` has each quantized weight's number of elements, in the graph's order."""
        self._plan, self._seconds, self._progress = base.plan, seconds, progress
        self._began = time.monotonic()

        def has_time() -> bool:
            progress("Ranking layers by sensitivity", min(self._time_used() / _RANKING_SHARE, 1))
            return self._time_used() <= _RANKING_SHARE

        found = find_sensitivity(base.plan, list(sizes), base.layer_db, db, has_time)
        self.ranking = tuple(sorted(sizes, key=lambda name: -found.errors[name]))
        self._order = sorted(sizes, key=lambda name: -found.errors[name] / sizes[name])  # the most gain for the cost
        gains = list(itertools.accumulate(found.errors[name] for name in self._order))
        self._halving = bisect.bisect_left(gains, gains[-1] / 2) + 1 if gains else 0  # this many layers halve the error
        self.notes: list[str] = []
        if found.measured_alone < len(sizes):
            self.notes.append(
                f"Time ran out with {found.measured_alone} of {len(sizes)} layers measured alone, and the others in "
                "groups; see --search-seconds."
            )

    def fewest(self, is_good: Callable[[Plan], bool], is_allowed: Callable[[Plan], bool]) -> Found:
        """Find the fewest layers to keep in higher precision for `is_good` to hold, or else the most allowed."""
        to_float: list[_Raise] = [(name, None) for name in self._order]

        def to_eight_bits(scheme: str) -> list[_Raise]:
            return [(name, INT8_WEIGHTS.name) for name in self._order if self._plan[name].scheme == scheme]

        # Move int4 layers to int8, all of them if need be, before any layer goes to float.
        found = self._fewest_of(to_eight_bits(INT4.name) + to_float, is_good, is_allowed)
        if found.good_enough or not to_eight_bits(STATIC):
            return found
        # Float convolutions would be too large, so fall back to int8 weights with float arithmetic first.
        return self._fewest_of(to_eight_bits(STATIC) + to_float, is_good, is_allowed)

    def _fewest_of(
        self, steps: Sequence[_Raise], is_good: Callable[[Plan], bool], is_allowed: Callable[[Plan], bool]
    ) -> Found:
        def first(count: int) -> Plan:
            return with_raised(self._plan, dict(steps[:count]))

        most = bisect.bisect_left(range(1, len(steps) + 1), True, key=lambda count: not is_allowed(first(count)))
        if not is_good(first(most)):
            return Found(dict(steps[:most]), False)
        failing, good = -1, most
        while good - failing > 1:
            if self._time_used() > 1:
                self.notes.append(
                    "Time ran out, so more layers may have been raised than needed; see --search-seconds."
                )
                break
            self._progress("Raising the most sensitive layers", self._time_used())
            count = self._halving if failing < self._halving < good else (failing + good) // 2
            failing, good = (failing, count) if is_good(first(count)) else (count, good)
        return Found(dict(steps[:good]), True)

    def _time_used(self) -> float:
        return (time.monotonic() - self._began) / self._seconds if self._seconds else math.inf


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
    """Estimate each weight's share of the output error, for as long as `has_time` allows.

    Small errors add up, so a group of neighbouring layers is measured by quantizing only that group. The worst group is
    split first, so the layers that matter are the first to be measured alone. Within a group, the error is shared out
    by `layer_db`. `suspects` are the quantized weights in the graph's order.
    """
    least = max(layer_db.values(), default=0)  # embedding tables are not measured, and count as least harmful
    own = {name: 10 ** (-layer_db.get(name, least) / 10) for name in suspects}
    errors, alone = {tuple(suspects): 1.0}, 0
    while has_time() and (longer := [group for group in errors if len(group) > 1]):
        worst = max(longer, key=errors.__getitem__)
        del errors[worst]
        for part in _parts(worst, 2 if errors else _FIRST_GROUPS):
            errors[part] = 10 ** (-db({name: plan[name] if name in part else Choice(None) for name in plan}) / 10)
            alone += len(part) == 1
    shares = {
        name: error * own[name] / sum(map(own.__getitem__, part)) for part, error in errors.items() for name in part
    }
    return Sensitivity(shares, len(suspects) if len(suspects) == 1 else alone)


def _parts(group: Group, count: int) -> list[Group]:
    ends = [len(group) * number // count for number in range(count + 1)]
    return [group[start:stop] for start, stop in itertools.pairwise(ends) if stop > start]
