"""Describe a build's outcome in plain words, for the terminal and for the top of the report."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator

from onnxpress.precisions import INT8
from onnxpress.results import BuildResult, FileReport, WeightReport
from onnxpress.runtime.sample import Kind
from onnxpress.runtime.tasks import find_task
from onnxpress.runtime.verification import none_failed


def summary(result: BuildResult, file: FileReport) -> str:
    """Describe one file's fidelity, size and speed in a sentence without a full stop."""
    samples = {"built-in": "built-in samples", "made-up": "random inputs"}.get(result.samples.origin, "of your samples")
    parts = [f"{file.fidelity.in_words} {samples}" if file.fidelity else "not compared with the original"]
    if (ratio := result.original_size / max(file.size, 1)) >= 1.05:
        parts.append(f"{ratio:.1f} times smaller")
    else:
        parts.append("the same size" if ratio > 0.95 else f"{1 / max(ratio, 1e-9):.1f} times larger")
    if file.speeds:
        workload = 0 if file.fidelity and file.fidelity.divergence is None else -1
        speed = file.in_each_engine[-1].speeds[workload]
        parts.append(
            f"{speed.speedup:.1f} times as fast as {result.original_engine} on this CPU ({speed.workload}, one thread)"
        )
        if file.fused:
            parts[-1] += f" in the fused engine, and {file.speeds[workload].speedup:.1f} times in ONNX Runtime"
    return ", ".join(parts)


def remarks(result: BuildResult) -> Iterator[str]:
    """Yield the caveats that follow the summary, such as which engine runs each file and what was not checked."""
    for file in result.files:
        raised = [weight for weight in file.weights if weight.reason]
        share = _parameters(raised) / max(_parameters(file.weights), 1)
        if share > 0.5 or len(raised) > len(file.weights) / 2:
            yield (
                f"The {file.precision} file is mostly in a higher precision: {len(raised)} of its "
                f"{len(file.weights)} layers are, with {share:.0%} of the weights."
            )
    for file in result.files:
        if file.fused:
            layers = "{} of its {} attention layers".format(*file.fused_layers)
            yield f"In onnxpress, {file.precision} runs in the fused engine, which takes {layers}."
        elif result.target == "cpu":
            yield f"{file.precision} runs in ONNX Runtime, and not in the fused engine, because {file.why_not_fused}."
    if any(file.is_pruned for file in result.files):
        yield "It was pruned for data like yours. On other kinds of input its answers may be far from the original's."
    if result.target == "web" and any(file.speeds for file in result.files):
        yield "The times are not a browser's. `onnxpress verify --browser` measures those."
    if result.target == "web" and any(file.precision == INT8.name for file in result.files):
        yield (
            "A browser rounds int8 differently from `run`, so its answers may differ from `run`'s about as much as "
            "either differs from the original's. That has moved a score by up to 0.06 where a model was unsure."
        )
    if result.target == "gpu" and any(file.speeds for file in result.files):
        yield "The times are not a GPU's. `onnxpress bench --provider` measures those."
    if result.input_limits:
        yield f"It was checked only where {' and '.join(result.input_limits)}. `load` and `run` refuse other inputs."
    yield from _against_library(result)


def _parameters(weights: Iterable[WeightReport]) -> int:
    return sum(math.prod(weight.shape) for weight in weights)


def _against_library(result: BuildResult) -> Iterator[str]:
    answered = [check for check in result.library_checks if check.db is not None]
    if result.departures:
        yield f"Its answers are NOT the checkpoint's own: {'; '.join(result.departures)}."
    if not answered and result.library:
        was_asked = result.library_checks and none_failed(result.library_checks)
        why = f"{result.library} gave no answer" if was_asked else result.library
        yield f"It was NOT compared with a library on raw inputs, since {why}. onnxpress prepared the inputs itself."
    elif not none_failed(result.library_checks):
        yield f"On raw inputs, the bundle DIFFERS from {result.library}."
    elif answered and result.departures:
        yield f"It was checked against {result.library} with that change made there too."
    elif answered:
        skipped = ", ".join(check.name for check in result.library_checks if check.passed is None)
        yield f"On raw inputs, the bundle agrees with {result.library}." + (
            f" Not compared: {skipped}." if skipped else ""
        )


def pruning_hint(result: BuildResult) -> str | None:
    """Suggest --prune if the model is of a kind that gains from pruning, and the build did not try it."""
    has_blocks = any(report.id == "attention" and report.count for report in result.rewrites)
    is_untried = all(file.pruning is None and file.fidelity for file in result.files)
    if has_blocks and is_untried and result.passed and find_task(result.task).pruned_metric:
        return "With a few thousand unlabelled rows as --data, --prune can make it up to twice as fast again."
    return None


def way_out(result: BuildResult) -> str | None:
    """Return advice for a bundle that failed or was not checked, or None if it passed."""
    if result.passed is None:
        return "Check it with `onnxpress verify`, given the original model, this bundle and --data."
    if result.passed:
        return None
    is_inexact = not none_failed((*result.checks, *result.library_checks))
    return "See the failed checks in report.html." if is_inexact else "Build it again with --precision auto."


def next_command(result: BuildResult, bundle: str) -> str:
    """Suggest a command for trying out a bundle that has not failed. `bundle` must be quoted for a shell."""
    if result.passed and result.target == "web":
        return f"onnxpress serve {bundle}"
    inputs = {
        Kind.TEXT: None if result.task == "fill-mask" else '"some text"',
        Kind.PAIR: '--query "a question" "some text"',
        Kind.IMAGE: f"{bundle}/reference/0.png" if result.passed else None,
    }.get(find_task(result.task).kind)
    if inputs is None:
        return f"onnxpress serve {bundle}"  # its /docs page has an example, and takes the user's own files
    return f"onnxpress run {bundle} {inputs}"
