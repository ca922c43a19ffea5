"""Render the results of `verify` and `bench`."""

from __future__ import annotations

from collections.abc import Sequence

from onnxpress import results
from onnxpress.cli.rendering.lines import VERDICTS, Lines, against_budget, score_lines, table
from onnxpress.figures import closeness, decibels, milliseconds, size

_MARKS = {True: "ok", False: "FAILED", None: "not run"}
_COMPARED = _MARKS | {None: "not checked"}  # it ran, but on inputs that prove nothing


def verify_lines(result: results.VerifyResult) -> Lines:
    yield from table([[_MARKS[c.passed], c.name, decibels(c.db), c.note] for c in result.checks], numbers_from=4)
    yield from table(_browser_rows(result.browser), numbers_from=7)
    for item in result.comparisons:
        yield f"{_COMPARED[item.passed]}  {item.candidate} against {item.reference}{item.inputs and f', {item.inputs}'}"
        yield f"    {closeness(item.fidelity)}; {item.fidelity.measure} {against_budget(item.fidelity)}"
        yield from (f"    {line}" for line in score_lines(item.fidelity))
        yield from (
            f"    {d.setting} differs: {d.candidate}, where the reference has {d.reference}" for d in item.differences
        )
    yield from result.notes
    yield VERDICTS[result.passed]


def bench_lines(result: results.BenchResult) -> Lines:
    rows = [["model", "threads", "shape", "median", "p95", "spread", "samples/s", "speed-up", "peak memory", "size"]]
    generates = any(timing.first_token_ms is not None for timing in result.timings)
    rows[0] += ["first token", "tokens/s"] if generates else []
    for t in result.timings:
        shape = f"{t.batch_size} x {t.length}" if t.length else str(t.batch_size)
        times = (f"{t.median_ms:.2f} ms", f"{t.p95_ms:.2f} ms", f"{t.spread:.0%}", f"{t.samples_per_second:,.1f}")
        rows.append([t.model, str(t.threads), shape, *times, f"{t.speedup:.2f}x", size(t.peak_memory), size(t.size)])
        if generates:
            rates = (t.first_token_ms, t.tokens_per_second)
            rows[-1] += ["", ""] if None in rates else [f"{rates[0]:.1f} ms", f"{rates[1]:,.1f}"]
    yield from table(rows)
    yield from result.notes


def _browser_rows(runs: Sequence[results.BrowserRun]) -> list[list[str]]:
    rows = [["", "precision", "device", "fidelity", "load", "one sample", ""]] if runs else []
    for run in runs:
        times = ("" if time is None else milliseconds(time) for time in (run.load_ms, run.latency_ms))
        rows.append([_MARKS[run.passed], run.precision, run.device, decibels(run.db), *times, run.note])
    return rows
