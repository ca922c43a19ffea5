"""A build's outcome in words that need no background, for the terminal and for the top of the report."""

from __future__ import annotations

import math
from collections.abc import Iterator

from onnxpress.results import BuildResult, FileReport
from onnxpress.runtime.sample import Kind
from onnxpress.runtime.tasks import find_task

_INPUTS = {
    Kind.TEXT: '"some text"',
    Kind.PAIR: '--query "a question" "some text"',
    Kind.IMAGE: "photo.jpg",
    Kind.AUDIO: "sound.wav",
    Kind.FEED: "inputs.npz",
}


def summary(result: BuildResult, file: FileReport) -> str:
    """One file's verdict as a sentence, without its full stop."""
    samples = {"built-in": "built-in samples", "made-up": "random inputs"}.get(result.samples.origin, "of your samples")
    parts = [f"{file.fidelity.in_words} {samples}" if file.fidelity else "not compared with the original"]
    if (ratio := result.original_size / max(file.size, 1)) >= 1.05:
        parts.append(f"{ratio:.1f} times smaller")
    else:
        parts.append("the same size" if ratio > 0.95 else f"{1 / max(ratio, 1e-9):.1f} times larger")
    if file.speeds:
        speed = file.speeds[0 if file.fidelity and file.fidelity.divergence is None else -1]
        parts.append(f"{speed.speedup:.1f} times as fast as {result.original_engine} on this CPU ({speed.workload})")
    return ", ".join(parts)


def remarks(result: BuildResult) -> Iterator[str]:
    """What a reader of the verdict must also know."""
    for file in result.files:
        counts = [(math.prod(weight.shape), bool(weight.reason)) for weight in file.weights]
        raised = sum(count for count, is_raised in counts if is_raised) / max(sum(count for count, _ in counts), 1)
        if max(raised, sum(is_raised for _, is_raised in counts) / max(len(counts), 1)) > 0.5:
            yield (
                f"The {file.precision} file is mostly in a higher precision: {sum(r for _, r in counts)} of its "
                f"{len(counts)} layers are, with {raised:.0%} of the weights."
            )
    if any(file.is_pruned for file in result.files):
        yield "It was pruned for data like yours. On other kinds of input its answers may be far from the original's."
    if result.target == "web" and any(file.speeds for file in result.files):
        yield "The times are not a browser's. `onnxpress verify --browser` measures those."
    if result.target == "gpu" and any(file.speeds for file in result.files):
        yield "The times are not a GPU's. `onnxpress bench --provider` measures those."
    ran = [check.passed for check in result.library_checks if check.passed is not None]
    if ran:
        yield f"On raw inputs, the bundle {'agrees with' if all(ran) else 'DIFFERS from'} {result.library}."
    elif result.library:
        why = f"{result.library} gave no answer" if result.library_checks else result.library
        yield f"It was compared with the original's outputs on inputs that onnxpress prepared, since {why}."


def pruning_hint(result: BuildResult) -> str | None:
    """For a model of the kind that gains from pruning, unless that was tried."""
    has_blocks = any(report.id == "attention" and report.count for report in result.rewrites)
    is_untried = all(file.pruning is None and file.fidelity for file in result.files)
    if has_blocks and is_untried and result.passed and find_task(result.task).pruned_metric:
        return "With a few thousand unlabelled rows as --data, --prune can make it up to twice as fast again."
    return None


def next_command(result: BuildResult, bundle: str) -> str:
    if result.passed is None:
        return f"onnxpress verify MODEL {bundle} --data FILE"
    if not result.passed:
        is_inexact = any(check.passed is False for check in (*result.checks, *result.library_checks))
        return f"open {bundle}/report.html" if is_inexact else f"onnxpress build MODEL -o {bundle} --precision auto"
    if result.target == "web":
        return f"onnxpress serve {bundle}"
    inputs = '"Paris is the [MASK] of France."' if result.task == "fill-mask" else _INPUTS[find_task(result.task).kind]
    return f"onnxpress run {bundle} {inputs}"
