"""Render the results of `inspect` and `push`."""

from __future__ import annotations

from onnxpress import results
from onnxpress.cli.rendering.lines import Lines, shape_text, table
from onnxpress.figures import size
from onnxpress.text import shortened


def inspect_lines(result: results.InspectResult) -> Lines:
    opsets = ", ".join(f"{name} {version}" for name, version in result.opsets.items())
    yield f"{', '.join(file.name for file in result.files)}: {size(result.size)}"
    yield f"IR version {result.ir_version}; opsets {opsets}; producer {result.producer or 'not named'}"
    need = result.oldest_runtime
    why = f"for {', '.join(need.reasons)}" if need.reasons else "the oldest that onnxpress knows; an older one may do"
    yield f"Needs ONNX Runtime {'at least ' if need.reasons else ''}{need.version}, {why}"
    yield from [f"No release that onnxpress knows has {', '.join(need.unknown)}"] if need.unknown else []
    sections = {
        "Inputs": [[port.name, port.dtype, shape_text(port.shape)] for port in result.inputs],
        "Outputs": [[port.name, port.dtype, shape_text(port.shape)] for port in result.outputs],
        "Bytes": [[name, size(count), f"{count / result.size:.0%}"] for name, count in result.bytes_by_type.items()],
        "Largest tensors": [[t.name, t.dtype, shape_text(t.shape), size(t.size)] for t in result.largest],
        "Operators": [[name, str(count)] for name, count in result.operators.items()],
        "Metadata": [[key, shortened(value, 80)] for key, value in result.metadata.items()],
    }
    for title, rows in sections.items():
        yield from ["", title, *(f"  {line}" for line in table(rows, numbers_from=9))] if rows else []


def push_lines(result: results.PushResult) -> Lines:
    yield from (f"{size(count):>10}  {name}" for name, count in result.files.items())
    yield from (f"{'removed':>10}  {name}" for name in result.removed)
    yield from result.notes
    what = f"{len(result.files)} files, {size(sum(result.files.values()))}, to {result.url}"
    if result.commit is None:
        yield f"Would push {what}{', private' if result.private else ''}. The Hub was not contacted."
    else:
        yield f"Pushed {what}, which is {'private' if result.private else 'public'}. Commit {result.commit[:7]}."
