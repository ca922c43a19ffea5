"""Lay out the report's chart of speed against agreement for the pruned sizes. Coordinates are in SVG units."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from onnxpress.results import Pruning

_LEFT, _RIGHT, _TOP, _BOTTOM = 70, 615, 14, 214
_TICKS = 5


@dataclass(frozen=True)
class Point:
    x: float
    y: float
    is_chosen: bool


@dataclass(frozen=True)
class Tick:
    place: float
    text: str


@dataclass(frozen=True)
class TradeChart:
    points: list[Point]  # the unpruned model comes first
    budget: float
    x_ticks: list[Tick]
    y_ticks: list[Tick]


def trade_chart(pruning: Pruning, budget: float) -> TradeChart:
    sizes = sorted(((size.work, size.speedup, size.agreement) for size in pruning.sizes), reverse=True)
    works, speeds, agreements = zip((1.0, 1.0, 1.0), *sizes, strict=True)
    across, down = (min(speeds), max(*speeds, 1.1)), (min(*agreements, budget, 0.999), 1.0)

    def x(speed: float) -> float:
        return round(float(np.interp(speed, across, (_LEFT, _RIGHT))), 1)

    def y(agreement: float) -> float:
        return round(float(np.interp(agreement, down, (_BOTTOM, _TOP))), 1)

    return TradeChart(
        [Point(x(s), y(a), work == pruning.work) for work, s, a in zip(works, speeds, agreements, strict=True)],
        y(budget),
        [Tick(x(speed), f"{speed:.2f}x") for speed in np.linspace(*across, _TICKS)],
        [Tick(y(agreement), f"{agreement:.3f}") for agreement in np.linspace(*down, _TICKS)],
    )
