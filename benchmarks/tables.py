"""Results as Markdown."""

from __future__ import annotations

import importlib.metadata
import os
import platform
import re
from collections.abc import Iterable, Sequence

import torch

from benchmarks.results import (
    CTRANSLATE2,
    OPENVINO_FLOAT,
    OPENVINO_INT8,
    OUR_FILE,
    OURS,
    PYTORCH,
    QUANTIZED,
    Pass,
    Race,
)

_INT8 = (*QUANTIZED, OPENVINO_INT8, OUR_FILE, OURS)
# Each shows the fastest of its files.
_COLUMNS = {
    PYTORCH: [PYTORCH],
    QUANTIZED[0]: QUANTIZED,
    OPENVINO_FLOAT: [OPENVINO_FLOAT, OPENVINO_INT8],
    CTRANSLATE2: [CTRANSLATE2],
    OUR_FILE: [OUR_FILE],
    OURS: [OURS],
}


def machine() -> str:
    versions = ", ".join(
        f"{name} {importlib.metadata.version(name)}"
        for name in ("onnxruntime", "openvino", "nncf", "ctranslate2", "torch", "transformers")
    )
    abilities = torch.cpu.get_capabilities()
    features = [name for name, has in abilities.items() if has and re.search("avx2|512_f$|vnni|amx|dot|i8mm", name)]
    processor = f"{abilities['cpu_name']} ({', '.join(features)})"
    return f"{platform.system()} on {processor}, {os.cpu_count()} cores; {versions}\n"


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
            + [f"{time:.2f}".replace("inf", "") for time in (heat.fastest(*names) for names in _COLUMNS.values())]
            + [f"{heat.lead:.2f}x", f"{heat.limit * race.rates[threads] / rate:.2f}"]
            for race in results
            for heat in race.heats
            if heat.threads == threads
        )
        parts.append(f"{threads} thread{'s' * (threads > 1)}; the int8 rate is {rate / 1e9:.0f} GOP/s.\n")
        parts.append(_table(["Model", "Workload", *_COLUMNS, "Lead", "Limit"], rows, words=2))
    cells = (
        [race.short_name, *(f"{race.db[name]:.1f} dB, {race.megabytes[name]:.1f} MB" for name in _INT8)]
        for race in results
    )
    return "\n".join([*parts, _table(["Model", *_INT8], cells, words=1)])


def _table(header: Sequence[str], rows: Iterable[Sequence[str]], words: int) -> str:
    rule = ["---" if index < words else "---:" for index in range(len(header))]
    return "".join(f"| {' | '.join(row)} |\n" for row in (header, rule, *rows))
