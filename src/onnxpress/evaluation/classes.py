"""Check that a model keeps each of the original's classes, since an average can hide the loss of a rare one."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence

from onnxpress.errors import OnnxpressError
from onnxpress.runtime.answer import Answer, Metric
from onnxpress.runtime.processors.processor import Processor

EVERY_CLASS = "each class by itself"  # the check's name
_LEEWAY = 4  # a class may lose this many times the share that the budget allows to all of them together
_FEWEST_MEMBERS, _CLASSES_NAMED = 10, 12
_FALSE_ALARMS = 0.05  # the significance level for all the classes together (Bonferroni)


def refuse_rare_classes(processor: Processor, answers: Sequence[Answer]) -> None:
    """Raise if a class is too rare in the original's `answers` to check, since pruning may drop such a class."""
    metric = processor.metric
    counts = Counter(name for name, _ in metric.classes(answers, answers)) if metric.classes else Counter()
    rare = [f"{name} ({counts[key]})" for key, name in metric.class_names.items() if counts[key] < _FEWEST_MEMBERS]
    if rare:
        more = f" and {len(rare) - _CLASSES_NAMED:,} more" if len(rare) > _CLASSES_NAMED else ""
        raise OnnxpressError(
            f"--prune cannot show that it keeps every class. Among the {len(answers):,} rows kept to judge it, the "
            f"model finds fewer than {_FEWEST_MEMBERS} of {', '.join(rare[:_CLASSES_NAMED])}{more}. Give more rows of "
            "those, raising --samples if need be, or leave out --prune."
        )


def lost_classes(metric: Metric, expected: Sequence[Answer], actual: Sequence[Answer], budget: float) -> list[str]:
    """Return "kept of total" for each class that loses too many members, and more than chance would explain."""
    members = list(metric.classes(expected, actual)) if metric.classes else []
    totals, losses = Counter(name for name, _ in members), Counter(name for name, is_kept in members if not is_kept)
    allowed = min(max(1 - budget, 1e-6), 1 / (_LEEWAY + 1))
    return [
        f"{totals[name] - lost} of {totals[name]}"
        for name, lost in losses.items()
        if lost > _LEEWAY * allowed * totals[name]
        and _chance(lost, totals[name], allowed) < _FALSE_ALARMS / len(totals)
    ]


def _chance(count: int, total: int, share: float) -> float:
    """Return the binomial probability of at least `count` events in `total` draws, each with probability `share`."""

    def log_term(k: int) -> float:
        ways = math.lgamma(total + 1) - math.lgamma(k + 1) - math.lgamma(total - k + 1)
        return ways + k * math.log(share) + (total - k) * math.log1p(-share)

    return sum(math.exp(log_term(k)) for k in range(count, total + 1))
