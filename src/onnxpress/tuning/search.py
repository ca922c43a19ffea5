"""When a plan is not close enough, find the fewest layers to raise to a higher precision."""

from __future__ import annotations

import bisect
import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from onnxpress.progress import Progress
from onnxpress.quantization.plan import Choice, Plan
from onnxpress.quantization.schemes.int8_static import STATIC

Raised = dict[str, str | None]  # the scheme that each raised weight goes to; None is float

_Raise = tuple[str, str | None]
_RANKING_SHARE = 0.6  # of the time


def with_raised(plan: Plan, raised: Mapping[str, str | None]) -> Plan:
    reason = "too sensitive: raised to meet the budget"
    return plan | {name: Choice(scheme, reason) for name, scheme in raised.items()}


@dataclass(frozen=True)
class Found:
    raised: Raised
    good_enough: bool


class Search:
    """Ranks the layers once. It can then be asked for several standards, all within one time limit."""

    def __init__(
        self, plan: Plan, suspects: Sequence[str], db: Callable[[Plan], float], seconds: float, progress: Progress
    ) -> None:
        """`suspects` are the quantized weights, in the order to measure them in case time runs out."""
        self._plan, self._seconds, self._progress = plan, seconds, progress
        self._began = time.monotonic()
        self.notes: list[str] = []
        alone: dict[str, float] = {}
        for name in suspects:
            if self._time_used() > _RANKING_SHARE:
                self.notes.append(
                    f"Time ran out with {len(alone)} of {len(suspects)} layers ranked; see --search-seconds."
                )
                break
            progress("Ranking layers by sensitivity", len(alone) / len(suspects))
            alone[name] = db({other: plan[name] if other == name else Choice(None) for other in plan})
        self.ranking = (*sorted(alone, key=alone.__getitem__), *suspects[len(alone) :])

    def fewest(self, is_good: Callable[[Plan], bool], is_allowed: Callable[[Plan], bool]) -> Found:
        """The fewest raises that are good enough; failing that, the most that are allowed."""
        to_float: list[_Raise] = [(name, None) for name in self.ranking]

        def to_eight_bits(scheme: str) -> list[_Raise]:
            return [(name, "int8-weights") for name in self.ranking if self._plan[name].scheme == scheme]

        # Four bits go to eight, all of them if need be, before anything goes to float.
        found = self._fewest_of(to_eight_bits("int4") + to_float, is_good, is_allowed)
        if found.good_enough or not to_eight_bits(STATIC):
            return found
        # There is no room for enough convolutions in float, but they can all compute in float from eight-bit weights.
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
            count = min(2 * failing + 2, (failing + good) // 2)  # usually a very few are to blame
            failing, good = (failing, count) if is_good(first(count)) else (count, good)
        return Found(dict(steps[:good]), True)

    def _time_used(self) -> float:
        return (time.monotonic() - self._began) / self._seconds if self._seconds else math.inf
