"""When a plan misses its budget, find the fewest layers to raise to a higher precision."""

from __future__ import annotations

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

from onnxpress.progress import Progress
from onnxpress.quantization.plan import Choice, Plan

Raised = dict[str, str | None]  # the scheme that each raised weight goes to; None is float

_RANKING_SHARE = 0.6  # of the time


@dataclass(frozen=True)
class Trials:
    """What the search can ask about a plan."""

    error: Callable[[Plan], float]  # smooth, quick, and additive over layers
    meets_budget: Callable[[Plan], bool]
    is_allowed: Callable[[Plan], bool]  # small enough


@dataclass(frozen=True)
class Found:
    raised: Raised
    met: bool
    ranking: tuple[str, ...]  # the most sensitive first
    notes: tuple[str, ...]


def with_raised(plan: Plan, raised: Mapping[str, str | None]) -> Plan:
    reason = "too sensitive: raised to meet the budget"
    return plan | {name: Choice(scheme, reason) for name, scheme in raised.items()}


def search(plan: Plan, suspects: Sequence[str], trials: Trials, seconds: float, progress: Progress) -> Found:
    """`suspects` are the quantized weights, in the order to measure them in case time runs out."""
    began = time.monotonic()
    errors: dict[str, float] = {}
    for name in suspects:
        if time.monotonic() > began + seconds * _RANKING_SHARE:
            break
        progress("Ranking layers by sensitivity", len(errors) / len(suspects))
        errors[name] = trials.error({other: plan[name] if other == name else Choice(None) for other in plan})
    ranking = [*sorted(errors, key=lambda name: -errors[name]), *suspects[len(errors) :]]
    notes = []
    if len(errors) < len(suspects):
        notes.append(f"Time ran out after {len(errors)} of {len(suspects)} layers were ranked; see --search-seconds.")

    # Four bits go to eight, all of them if need be, before anything goes to float.
    steps: list[tuple[str, str | None]] = [(name, "int8-weights") for name in ranking if plan[name].scheme == "int4"]
    steps += [(name, None) for name in ranking]

    def first(count: int) -> Plan:
        return with_raised(plan, dict(steps[:count]))

    most = _bisect(0, len(steps) + 1, lambda count: not trials.is_allowed(first(count))) - 1
    if not most or not trials.meets_budget(first(most)):
        return Found(dict(steps[:most]), False, tuple(ranking), tuple(notes))
    failing, meeting = 0, most
    while meeting - failing > 1:
        if time.monotonic() > began + seconds:
            notes.append("Time ran out, so more layers may have been raised than needed; see --search-seconds.")
            break
        progress("Raising the most sensitive layers", (time.monotonic() - began) / max(seconds, 1e-9))
        count = min(2 * failing + 1, (failing + meeting) // 2)  # usually a very few are to blame
        failing, meeting = (failing, count) if trials.meets_budget(first(count)) else (count, meeting)
    return Found(dict(steps[:meeting]), True, tuple(ranking), tuple(notes))


def _bisect(low: int, high: int, holds: Callable[[int], bool]) -> int:
    """The least number above `low` for which `holds`, taking it to hold for `high`."""
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (low, middle) if holds(middle) else (middle, high)
    return high
