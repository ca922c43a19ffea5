"""Results as Markdown."""

from __future__ import annotations

import importlib.metadata
import os
import platform
from collections.abc import Iterable, Sequence

from benchmarks.results import FLOAT, OURS, PEERS, PYTORCH, Pass, Race


def machine() -> str:
    versions = ", ".join(
        f"{name} {importlib.metadata.version(name)}" for name in ("onnxruntime", "torch", "transformers")
    )
    return f"{platform.system()} on {platform.machine()}, {os.cpu_count()} cores; {versions}\n"


def streaming(passes: Sequence[Pass]) -> str:
    rows = (
        [item.name, f"{item.seconds:.1f}", f"{item.peak / 1e6:,.0f}", f"{item.written / 1e6:,.0f}"] for item in passes
    )
    return _table(["", "Seconds", "Peak MB", "Written MB"], rows, words=1)


def races(results: Sequence[Race]) -> str:
    parts = []
    for threads in results[0].rates:
        rate = max(race.rates[threads] for race in results)
        rows = (
            [race.short_name, heat.workload]
            + [f"{time:.1f}" for time in (heat.times[PYTORCH], heat.times[FLOAT], heat.best_peer, heat.times[OURS])]
            + [f"{heat.lead:.2f}x", f"{heat.limit * race.rates[threads] / rate:.1f}"]
            for race in results
            for heat in race.heats
            if heat.threads == threads
        )
        parts.append(f"{threads} thread{'s' * (threads > 1)}; the int8 rate is {rate / 1e9:.0f} GOP/s.\n")
        parts.append(
            _table(["Model", "Workload", PYTORCH, FLOAT, "Best peer int8", OURS, "Lead", "Limit"], rows, words=2)
        )
    cells = (
        [race.short_name, *(f"{race.db[name]:.1f} dB, {race.megabytes[name]:.1f} MB" for name in (*PEERS, OURS))]
        for race in results
    )
    return "\n".join([*parts, _table(["Model", *PEERS, OURS], cells, words=1)])


def _table(header: Sequence[str], rows: Iterable[Sequence[str]], words: int) -> str:
    rule = ["---" if index < words else "---:" for index in range(len(header))]
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))
