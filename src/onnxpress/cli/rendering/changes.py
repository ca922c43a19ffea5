"""Render the results of `build`, `quantize` and `optimize`."""

from __future__ import annotations

import shlex
from collections.abc import Sequence

from onnxpress import results
from onnxpress.bundle.verdict import next_command, pruning_hint, remarks, summary, way_out
from onnxpress.cli.rendering.lines import VERDICTS, Lines, against_budget, score_lines, shape_text, table
from onnxpress.figures import closeness, decibels, left_alone, milliseconds, size

_NAMES_SHOWN = 4


def build_lines(result: results.BuildResult) -> Lines:
    yield f"{result.source}: {result.task}, for {result.target}"
    yield ""
    yield from _measurements(result)
    yield ""
    samples = result.samples
    cut = f"; {samples.truncated} truncated" if samples.truncated else ""
    hint = " Use --data to test on your own." if samples.origin == "built-in" else ""
    if samples.judged_on:
        yield f"Samples: {samples.origin}; {samples.tuned_on} to tune, {samples.judged_on} others to test{cut}.{hint}"
    yield from _rewrites(result.rewrites)
    yield from _checks("fp32 against the original", result.checks)
    yield from _checks(f"Against {result.library}", result.library_checks) if result.library_checks else ()
    for file in result.files:
        has_failure = any(check.passed is False for check in file.checks)
        lines = [
            *score_lines(file.fidelity),
            *_sizes_tried(file),
            *file.notes,
            *_left_alone(file.weights, _NAMES_SHOWN),
        ]
        lines += _checks("Checks", file.checks) if file.passed is None or has_failure else []
        if file.fidelity and not file.fidelity.met:
            lines.append(f"FAILED: {file.fidelity.measure} is {against_budget(file.fidelity)}.")
            lines += [f"Most to blame: {', '.join(file.to_blame)}"] if file.to_blame else []
            lines.append(
                "Try a higher --precision, more --data, --exclude for those layers, or a lower --min-agreement."
            )
        yield from [f"{file.precision}:", *(f"  {line}" for line in lines)] if lines else []
    yield from result.notes
    yield from filter(None, [pruning_hint(result)])
    yield ""
    yield from (f"{file.precision}: {summary(result, file)}." for file in result.files)
    yield from remarks(result)
    yield f"{VERDICTS[result.passed]} The bundle is in {result.bundle}; details are in {result.bundle / 'report.html'}."
    yield f"Next: {way_out(result) or next_command(result, shlex.quote(str(result.bundle)))}"


def quantize_lines(result: results.QuantizeResult) -> Lines:
    if not result.written:
        rows = [[w.name, shape_text(w.shape), w.stored_as, w.reason] for w in result.weights]
        yield from table([["weight", "shape", "stored as", "why"], *rows], numbers_from=4)
        yield ""
    else:
        yield from _left_alone(result.weights, None)
    yield from result.notes
    changed = sum(not weight.reason for weight in result.weights)
    yield (
        f"{'Wrote' if result.written else 'Would write'} {' and '.join(map(str, result.files))}: "
        f"{size(result.original_size)} -> {size(result.size)} ({result.size / result.original_size:.0%}), "
        f"{changed} of {len(result.weights)} weights in {result.precision}."
    )


def optimize_lines(result: results.OptimizeResult) -> Lines:
    yield from _rewrites(result.rewrites)
    if unmatched := [r.name for r in result.rewrites if not r.count and not r.reason]:
        yield f"Nothing matched: {'; '.join(unmatched)}"
    yield from _checks("Against the input", result.checks)
    yield from result.notes
    verdict = "Passed." if result.passed else "NOT SHOWN TO BE RIGHT."
    yield f"{verdict} Wrote {' and '.join(map(str, result.files))}, {size(result.size)}."


def _measurements(result: results.BuildResult) -> Lines:
    speeds, measure = result.files[0].speeds, next((f.fidelity.measure for f in result.files if f.fidelity), "")
    rows = [["", "size", "fidelity", measure, *(speed.workload for speed in speeds)]]
    rows.append(
        ["original", size(result.original_size), "", "", *(milliseconds(s.original_milliseconds) for s in speeds)]
    )
    for file in (own for stock in result.files for own in stock.in_each_engine):
        times = (f"{milliseconds(speed.milliseconds)}, {speed.speedup:.1f}x" for speed in file.speeds)
        fidelity = [closeness(file.fidelity), against_budget(file.fidelity)] if file.fidelity else ["not checked", ""]
        rows.append([file.precision, size(file.size), *fidelity, *times])
    yield from table(rows)
    if measure:
        yield f"{'Times are for each sample. ' if speeds else ''}Each 6 dB more halves the error."


def _sizes_tried(file: results.FileReport) -> Lines:
    if not (file.pruning and file.pruning.sizes and file.fidelity):
        return
    rows = [["work", "speed", file.fidelity.measure, "out of domain", ""]]
    for tried in sorted(file.pruning.sizes, key=lambda tried: -tried.work):
        other = "" if tried.out_of_domain is None else f"{tried.out_of_domain:.3f}"
        why_not = "too close to the budget" if tried.agreement >= file.fidelity.budget else "misses the budget"
        mark = "chosen" if tried.work == file.pruning.work else "" if tried.meets_budget else why_not
        rows.append([f"{tried.work:.0%}", f"{tried.speedup:.2f}x", f"{tried.agreement:.4f}", other, mark])
    yield from table(rows)


def _rewrites(reports: Sequence[results.RewriteReport]) -> Lines:
    done = [
        f"{r.name} {r.count}{f' of {r.candidates}' if r.candidates else ''}" for r in reports if r.count or r.candidates
    ]
    yield f"Rewritten: {'; '.join(done) or 'nothing'}"
    for report in reports:
        if report.reason:
            yield f"  {'Backed off' if report.backed_off else 'Left'}, {report.name}: {report.reason}"


def _checks(title: str, checks: Sequence[results.Check]) -> Lines:
    passed = [check for check in checks if check.passed]
    worst = decibels(min((check.db for check in passed if check.db is not None), default=None))
    if all(check.passed is None for check in checks):
        yield f"{title}: no check was run"
    else:
        yield f"{title}: {len(passed)} of {len(checks)} checks passed{f', at worst {worst}' if worst else ''}"
    for check in checks:
        if not check.passed:
            mark = "Not run" if check.passed is None else "FAILED"
            yield f"  {mark}, {check.name}: {check.note} {decibels(check.db)}".rstrip()


def _left_alone(weights: Sequence[results.WeightReport], most: int | None) -> Lines:
    for (stored_as, reason), names in left_alone(weights).items():
        more = f" and {len(names) - most} more" if most and len(names) > most else ""
        yield f"In {stored_as} ({reason}): {', '.join(names[:most])}{more}"
