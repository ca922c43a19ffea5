"""Results as lines of plain text. Nothing in them is markup, so a user's text stays text."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence

from onnxpress import results
from onnxpress.cli.browser_rows import browser_rows
from onnxpress.cli.text import printable, shortened
from onnxpress.figures import agreement, closeness, decibels, interval, milliseconds, size

_NAMES_SHOWN, _LABELS_SHOWN, _NUMBERS_SHOWN = 4, 5, 6

Lines = Iterator[str]


def render(result: object, inputs: Sequence[str]) -> Lines:
    return map(printable, _predictions(result, inputs) if isinstance(result, list) else _lines(result))


@functools.singledispatch
def _lines(result: object) -> Lines:
    raise TypeError(type(result))


@_lines.register
def _build(result: results.BuildResult) -> Lines:
    yield f"{result.source}: {result.task}, for {result.target}"
    yield ""
    yield from _measurements(result)
    yield ""
    samples = result.samples
    cut = f"; {samples.truncated} truncated" if samples.truncated else ""
    hint = " Use --data to judge on your own." if samples.origin == "built-in" else ""
    if samples.judged_on:
        yield f"Samples: {samples.origin}; {samples.tuned_on} to tune, {samples.judged_on} others to judge{cut}.{hint}"
    yield from _rewrites(result.rewrites)
    yield from _checks("fp32 against the original", result.checks)
    for file in result.files:
        has_failure = any(check.passed is False for check in file.checks)
        lines = [*_score(file.fidelity), *file.notes, *_left_alone(file.weights, _NAMES_SHOWN)]
        lines += _checks("Checks", file.checks) if not file.fidelity or has_failure else []
        if file.fidelity and not file.fidelity.met:
            lines.append(f"FAILED: {file.fidelity.measure} is {_agreement(file.fidelity)}.")
            lines += [f"Most to blame: {', '.join(file.to_blame)}"] if file.to_blame else []
            lines.append(
                "Try a higher --precision, more --data, --exclude for those layers, or a lower --min-agreement."
            )
        yield from [f"{file.precision}:", *(f"  {line}" for line in lines)] if lines else []
    yield from result.notes
    yield ""
    verdict = {True: "Passed.", False: "FELL SHORT: see above.", None: "NOT CHECKED: see above."}[result.passed]
    yield f"{verdict} The bundle is in {result.bundle}; details are in {result.bundle / 'report.html'}."


def _measurements(result: results.BuildResult) -> Lines:
    speeds, measure = result.files[0].speeds, next((f.fidelity.measure for f in result.files if f.fidelity), "")
    rows = [["", "size", "fidelity", measure, *(speed.workload for speed in speeds)]]
    rows.append(
        ["original", size(result.original_size), "", "", *(milliseconds(s.original_milliseconds) for s in speeds)]
    )
    for file in result.files:
        times = (f"{milliseconds(speed.milliseconds)}, {speed.speedup:.1f}x" for speed in file.speeds)
        fidelity = [closeness(file.fidelity), _agreement(file.fidelity)] if file.fidelity else ["not checked", ""]
        rows.append([file.precision, size(file.size), *fidelity, *times])
    yield from _table(rows)
    if measure:
        yield f"{'Times are for each sample. ' if speeds else ''}Each 6 dB more halves the error."


@_lines.register
def _quantize(result: results.QuantizeResult) -> Lines:
    if not result.written:
        rows = [[w.name, _shape(w.shape), w.stored_as, w.reason] for w in result.weights]
        yield from _table([["weight", "shape", "stored as", "why"], *rows], numbers_from=4)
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


@_lines.register
def _optimize(result: results.OptimizeResult) -> Lines:
    yield from _rewrites(result.rewrites)
    if unmatched := [r.name for r in result.rewrites if not r.count and not r.reason]:
        yield f"Nothing matched: {'; '.join(unmatched)}"
    yield from _checks("Against the input", result.checks)
    yield from result.notes
    verdict = "Passed." if result.passed else "NOT SHOWN TO BE RIGHT."
    yield f"{verdict} Wrote {' and '.join(map(str, result.files))}, {size(result.size)}."


@_lines.register
def _verify(result: results.VerifyResult) -> Lines:
    marks = {True: "ok", False: "FAILED", None: "not run"}
    yield from _table([[marks[c.passed], c.name, decibels(c.db), c.note] for c in result.checks], numbers_from=4)
    yield from _table(browser_rows(result.browser), numbers_from=7)
    for item in result.comparisons:
        yield f"{marks[item.passed]}  {item.candidate} against {item.reference}"
        yield f"    {closeness(item.fidelity)}; {item.fidelity.measure} {_agreement(item.fidelity)}"
        yield from (f"    {line}" for line in _score(item.fidelity))
    yield from result.notes
    yield "Passed." if result.passed else "FELL SHORT: see above."


@_lines.register
def _bench(result: results.BenchResult) -> Lines:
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
    yield from _table(rows)
    yield from result.notes


@_lines.register
def _inspect(result: results.InspectResult) -> Lines:
    opsets = ", ".join(f"{name} {version}" for name, version in result.opsets.items())
    yield f"{', '.join(file.name for file in result.files)}: {size(result.size)}"
    yield f"IR version {result.ir_version}; opsets {opsets}; producer {result.producer or 'not named'}"
    need = result.oldest_runtime
    why = f"for {', '.join(need.reasons)}" if need.reasons else "the oldest that onnxpress knows; an older one may do"
    yield f"Needs ONNX Runtime {'at least ' if need.reasons else ''}{need.version}, {why}"
    yield from [f"No release that onnxpress knows has {', '.join(need.unknown)}"] if need.unknown else []
    sections = {
        "Inputs": [[port.name, port.dtype, _shape(port.shape)] for port in result.inputs],
        "Outputs": [[port.name, port.dtype, _shape(port.shape)] for port in result.outputs],
        "Bytes": [[name, size(count), f"{count / result.size:.0%}"] for name, count in result.bytes_by_type.items()],
        "Largest tensors": [[t.name, t.dtype, _shape(t.shape), size(t.size)] for t in result.largest],
        "Operators": [[name, str(count)] for name, count in result.operators.items()],
        "Metadata": [[key, shortened(value, 80)] for key, value in result.metadata.items()],
    }
    for title, rows in sections.items():
        yield from ["", title, *(f"  {line}" for line in _table(rows, numbers_from=9))] if rows else []


def _predictions(predictions: Sequence[results.Prediction], inputs: Sequence[str]) -> Lines:
    pairs = list(zip(inputs, predictions, strict=True))
    for text, prediction in sorted(
        pairs, key=lambda pair: -(pair[1].score or 0)
    ):  # ranks documents, and moves nothing else
        title = shortened(text, 100) + (" (truncated)" if prediction.truncated else "")
        yield title if prediction.score is None else f"{prediction.score:8.3f}  {title}"
        for label in (prediction.labels or ())[:_LABELS_SHOWN]:
            yield f"  {label.score:.4f}  {label.label}"
        for span in prediction.spans or ():
            yield f"  {span.score:.4f}  {f'{span.label}  ' if span.label else ''}{span.text}  [{span.start}:{span.end}]"
        yield from [f"  {prediction.text}"] if prediction.text else []
        yield from ["  nothing found"] if prediction.spans == () or prediction.text == "" else []
        if prediction.vector is not None:
            numbers = ", ".join(f"{number:.4f}" for number in prediction.vector[:_NUMBERS_SHOWN])
            yield f"  [{numbers}, ...] {len(prediction.vector)} numbers; --json prints them all"
        for name, values in (prediction.outputs or {}).items():
            yield f"  {name}: {shortened(str(values), 100)}"


def _rewrites(reports: Sequence[results.RewriteReport]) -> Lines:
    done = [
        f"{r.name} {r.count}{f' of {r.candidates}' if r.candidates else ''}" for r in reports if r.count or r.candidates
    ]
    yield f"Rewritten: {'; '.join(done) or 'nothing'}"
    for report in reports:
        yield from (
            [f"  {'Backed off' if report.backed_off else 'Left'}, {report.name}: {report.reason}"]
            if report.reason
            else []
        )


def _checks(title: str, checks: Sequence[results.Check]) -> Lines:
    passed = [check for check in checks if check.passed]
    worst = decibels(min((check.db for check in passed if check.db is not None), default=None))
    yield f"{title}: {len(passed)} of {len(checks)} checks passed{f', at worst {worst}' if worst else ''}"
    for check in checks:
        if not check.passed:
            mark = "Not run" if check.passed is None else "FAILED"
            yield f"  {mark}, {check.name}: {check.note} {decibels(check.db)}".rstrip()


def _left_alone(weights: Sequence[results.WeightReport], most: int | None) -> Lines:
    groups: dict[tuple[str, str], list[str]] = {}
    for weight in weights:
        if weight.reason:
            groups.setdefault((weight.stored_as, weight.reason), []).append(weight.name)
    for (stored_as, reason), names in groups.items():
        more = f" and {len(names) - most} more" if most and len(names) > most else ""
        yield f"In {stored_as} ({reason}): {', '.join(names[:most])}{more}"


def _score(fidelity: results.Fidelity | None) -> Lines:
    if fidelity and (score := fidelity.score):
        yield f"{score.measure} against your labels, with 95% intervals:"
        yield f"  before {score.before:.3f} ({interval(score.before_interval)})"
        yield f"  after  {score.after:.3f} ({interval(score.after_interval)})"
        yield f"  change {score.after - score.before:+.3f} ({interval(score.change_interval)})"


def _agreement(fidelity: results.Fidelity) -> str:
    return f"{agreement(fidelity)} (needs {fidelity.budget:g})"


def _shape(shape: Sequence[int | str] | None) -> str:
    return "any shape" if shape is None else f"[{', '.join(map(str, shape))}]"


def _table(rows: Sequence[Sequence[str]], numbers_from: int = 1) -> Lines:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        cells = (
            cell.rjust(width) if index >= numbers_from else cell.ljust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        )
        yield "  ".join(cells).rstrip()
