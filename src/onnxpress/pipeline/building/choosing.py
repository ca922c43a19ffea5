"""`--precision auto`: which of the precisions that were tried to keep."""

from __future__ import annotations

from onnxpress.measure.checks import none_failed
from onnxpress.pipeline.building.job import Made

_UNPASSED = {False: "misses the budget", None: "cannot be checked without --data"}


def fastest(tried: list[Made]) -> tuple[Made, list[str]]:
    """The fastest that passed, or else the nearest miss; and notes that say why."""
    passing = [made for made in tried if made.report.passed]
    sound = [made for made in tried if none_failed(made.report.checks)]
    if passing:
        chosen = min(passing, key=_time)
    elif sound:
        chosen = max(sound, key=lambda made: made.report.fidelity.db if made.report.fidelity else 0)
    else:
        chosen = min(tried, key=lambda made: made.report.size)
    others = "; ".join(f"{made.report.precision} {_why_not(made)}" for made in tried if made is not chosen)
    notes = [f"auto chose {chosen.report.precision}{'' if passing else ' as the nearest miss'}: {others}."]
    if (ratio := _time(chosen) / _time(first := tried[0])) > 1:
        notes.append(f"That is {ratio:.1f} times as slow as {first.report.precision}, which {_why_not(first)}.")
    return chosen, notes


def _time(made: Made) -> float:
    speeds, fidelity = made.report.speeds, made.report.fidelity
    generates = fidelity is not None and fidelity.divergence is not None  # then it is the later tokens that count
    return speeds[-1].milliseconds if generates else sum(speed.milliseconds for speed in speeds)


def _why_not(made: Made) -> str:
    failed = next((f"fails '{check.name}'" for check in made.report.checks if check.passed is False), None)
    return "is slower" if made.report.passed else failed or _UNPASSED[made.report.passed]
