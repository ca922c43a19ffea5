"""The lead over the fastest peer, as an SVG bar chart."""

from __future__ import annotations

import html
from collections.abc import Sequence

from benchmarks.results import Race

_LEFT, _BARS, _ROW, _TOP = 250, 400, 24, 56
_COLOURS = ("#2f6fdd", "#a9c4f2", "#d9761a", "#f0c49b")


def draw(races: Sequence[Race]) -> str:
    counts = list(races[0].rates)
    rows = [(race, workload) for race in races for workload in dict.fromkeys(heat.workload for heat in race.heats)]
    unit = _BARS / max(1, *(heat.lead for race in races for heat in race.heats))
    height, thickness = _TOP + _ROW * len(rows) + 24, (_ROW - 4) / len(counts)
    shapes = [_text(12, 22, "Speed of onnxpress int8 over the fastest peer", 'font-size="15" font-weight="bold"')]
    for index, count in enumerate(counts):
        shapes += [
            _bar(_LEFT + 100 * index, 34, 12, 10, index),
            _text(_LEFT + 100 * index + 17, 43, f"{count} thread{'s' * (count > 1)}"),
        ]
    for place, (race, workload) in enumerate(rows):
        top = _TOP + _ROW * place
        if workload == race.heats[0].workload:
            shapes.append(_text(12, top + 14, race.short_name))
        shapes.append(_text(_LEFT - 8, top + 14, workload, 'text-anchor="end"'))
        for index, heat in enumerate(heat for heat in race.heats if heat.workload == workload):
            shapes.append(_bar(_LEFT, top + index * thickness, heat.lead * unit, thickness - 1, index))
            shapes.append(
                _text(
                    _LEFT + max(heat.lead, 1) * unit + 4,  # clear of the peer's line
                    top + (index + 0.85) * thickness,
                    f"{heat.lead:.2f}x",
                    'font-size="10"',
                )
            )
    shapes.append(f'<path d="M{_LEFT + unit:.1f} {_TOP - 4}V{height - 22}" stroke="#222" stroke-dasharray="3"/>')
    shapes.append(_text(_LEFT + unit, height - 8, "the peer", 'text-anchor="middle"'))
    frame = f'width="{_LEFT + _BARS + 50}" height="{height}" font-family="sans-serif" font-size="12" fill="#222"'
    body = "\n".join(['<rect width="100%" height="100%" fill="#fff"/>', *shapes])
    return f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>\n{body}\n</svg>\n'


def _text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" {style}>{html.escape(words)}</text>'


def _bar(x: float, y: float, width: float, height: float, series: int) -> str:
    colour = _COLOURS[series % len(_COLOURS)]
    return f'<rect x="{x:.1f}" y="{y:.1f}" width="{width:.1f}" height="{height:.1f}" fill="{colour}"/>'
