"""`--precision auto`: which precisions are worth building, and which one to keep."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from onnxpress.compression.tuner import Goal
from onnxpress.pipeline.building.artifacts import Artifact
from onnxpress.runtime.verification import first_failed, none_failed

_WHY_NOT = {True: "is slower", False: "misses the budget", None: "cannot be checked without --data"}


def is_worth_building(goal: Goal, tried: Sequence[Artifact], generates: bool) -> bool:
    """Return whether to try `goal`. After the first two, only a quantized generative model can be faster."""
    may_be_faster = len(tried) < 2 or (generates and goal.settings.precision.scheme is not None)
    return may_be_faster or not any(item.report.passed for item in tried)


def keep_fastest(tried: Sequence[Artifact]) -> tuple[Artifact, list[str]]:
    """Delete the files of all but the best artifact. Return that one, and notes on why it was chosen."""
    chosen = _fastest(tried)
    for file in (file for item in tried if item is not chosen for file in (*item.files, *item.fused_files)):
        file.unlink()
    return chosen, list(_why_chosen(chosen, tried))


def _fastest(tried: Sequence[Artifact]) -> Artifact:
    """Return the fastest artifact that passed, or else the nearest miss."""
    if passing := [item for item in tried if item.report.passed]:
        return min(passing, key=_time)
    if sound := [item for item in tried if none_failed(item.report.checks)]:
        return max(sound, key=lambda item: item.report.fidelity.db if item.report.fidelity else 0)
    return min(tried, key=lambda item: item.report.size)


def _why_chosen(chosen: Artifact, tried: Sequence[Artifact]) -> Iterator[str]:
    others = "; ".join(f"{item.report.precision} {_why_not(item)}" for item in tried if item is not chosen)
    yield f"auto chose {chosen.report.precision}{'' if chosen.report.passed else ' as the nearest miss'}: {others}."
    if chosen.report.speeds and (first := tried[0]).report.speeds and (ratio := _time(chosen) / _time(first)) > 1:
        yield f"That is {ratio:.1f} times as slow as {first.report.precision}, which {_why_not(first)}."


def _time(artifact: Artifact) -> float:
    speeds, fidelity = artifact.report.in_each_engine[-1].speeds, artifact.report.fidelity
    generates = fidelity is not None and fidelity.divergence is not None  # then the time per token counts
    return speeds[-1].milliseconds if generates else sum(speed.milliseconds for speed in speeds)


def _why_not(artifact: Artifact) -> str:
    failed = first_failed(artifact.report.checks)
    return f"fails '{failed.name}'" if failed else _WHY_NOT[artifact.report.passed]
