"""Apply the rewrites, check the written result against the original, and back off any that breaks it."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import onnx_ir as ir

from onnxpress.compression.workbench import Workbench
from onnxpress.errors import OnnxpressError, first_line
from onnxpress.evaluation.checks import Trial, check_file
from onnxpress.graph.edit import sort_and_prune
from onnxpress.graph.layout import to_bytes
from onnxpress.graph.ports import name_lengths
from onnxpress.progress import Progress
from onnxpress.results import Check, RewriteReport
from onnxpress.rewrites import CANONICALISING, REWRITES, cache
from onnxpress.rewrites.norms import LAYER_NORM_OPSET
from onnxpress.rewrites.rewrite import Context, Rewrite
from onnxpress.runtime.generation.ports import ENCODER_MASK
from onnxpress.runtime.processors.processor import Task
from onnxpress.runtime.sample import Kind
from onnxpress.runtime.session import Session
from onnxpress.runtime.tensors import Array, Tensors
from onnxpress.runtime.verification import first_failed, none_failed
from onnxpress.targets import Target

REWRITING_OPSET = LAYER_NORM_OPSET  # older files are converted first
_DROP_PADDING = "if nothing reads the outputs at padded positions, --drop-padding makes padded batches faster"

# Writes a graph as fp32, runs the file, and compares it with the original.
Checker = Callable[[ir.Model], list[Check]]


@dataclass(frozen=True)
class Rewritten:
    model: ir.Model  # not lowered yet
    reports: tuple[RewriteReport, ...]
    checks: tuple[Check, ...]
    canonical: ir.Model  # before the rewrites that pack and fuse
    packing: tuple[Rewrite, ...]  # the packing rewrites that were not backed off
    context: Context

    def packed(self, graph: ir.Model) -> ir.Model:
        """Apply the packing rewrites to `graph`, which is the canonical graph or a pruned copy of it."""
        if graph is self.canonical:
            return self.model
        result = graph.clone()
        for rewrite in self.packing:
            rewrite.apply(result, self.context)
        return result


def fp32_checker(bench: Workbench, trials: Sequence[Trial]) -> Checker:
    return lambda model: check_file(trials, lambda: bench.open(model))


def keep_outputs(model: ir.Model, names: Sequence[str] | None) -> None:
    if names is None:
        return
    by_name = {value.name or "": value for value in model.graph.outputs}
    if not names or set(names) - set(by_name):
        raise OnnxpressError(f"--outputs must name some of this model's outputs: {', '.join(by_name)}.")
    model.graph.outputs[:] = [by_name[name] for name in dict.fromkeys(names)]
    sort_and_prune(model)


def evaluate(model: ir.Model, feed: Tensors) -> list[Array]:
    """Run a small graph once, as constant folding does."""
    return list(Session(to_bytes(model), threads=1)(feed).values())


def refuse_both_paddings(keep_padding: bool, drop_padding: bool) -> None:
    if keep_padding and drop_padding:
        raise OnnxpressError("--keep-padding and --drop-padding are opposites. Give one of them.")


def rewriting_context(
    target: Target, task: Task, keep_padding: bool, drop_padding: bool, why_keep: str = ""
) -> Context:
    """Build the rewrites' context. Only a model with a task is known to have 0/1 masks and unread padded outputs.

    `why_keep` is the model's own reason to keep padding, if it has one.
    """
    for_gpu = "a GPU would wait for the CPU to count the tokens" if target.on_gpu else ""
    has_task = task.kind is not Kind.FEED
    return Context(
        evaluate,
        "asked to keep padding" if keep_padding else why_keep or for_gpu,
        task.processor.generates,
        exact_at_padding=keep_padding or bool(why_keep) or not (has_task or drop_padding),
        binary_inputs=frozenset(("attention_mask", ENCODER_MASK) if has_task else ()),
    )


def rewrite_unchecked(model: ir.Model, context: Context, progress: Progress) -> Rewritten:
    return _rewrite(_with_named_lengths(model), context, None, progress)


def rewrite_checked(model: ir.Model, context: Context, check: Checker, progress: Progress) -> Rewritten:
    start = _with_named_lengths(model)
    result = _rewrite(start, context, None, progress)
    progress("Checking the rewritten graph", None)
    checks = check(result.model)
    # If the graph was wrong before any rewrite, no rewrite is to blame.
    if none_failed(checks) or not none_failed(check(start)):
        return dataclasses.replace(result, checks=tuple(checks))
    result = _rewrite(start, context, check, progress)
    return dataclasses.replace(result, checks=tuple(check(result.model)))


def _with_named_lengths(model: ir.Model) -> ir.Model:
    named = model.clone()
    name_lengths(named)
    return named


def _rewrite(model: ir.Model, context: Context, check: Checker | None, progress: Progress) -> Rewritten:
    """Apply the rewrites in order. With `check`, each one is checked, and skipped if it breaks the graph."""
    reports, canonical, packing = [], model, []
    for index, rewrite in enumerate(REWRITES):
        progress("Finding the rewrite at fault" if check else "Rewriting", index / len(REWRITES))
        model, report = _attempt(rewrite, model, context, check)
        reports.append(report)
        if rewrite in CANONICALISING:
            canonical = model
        elif not report.backed_off:
            packing.append(rewrite)
        if context.generates and rewrite is cache.REWRITE and report.backed_off:
            raise OnnxpressError(
                f"This model cannot be given a key/value cache, since {report.reason}. Without one, generating "
                "would be too slow to use. If another tool can export it, `onnxpress quantize` takes that file."
            )
    return Rewritten(model, tuple(reports), (), canonical, tuple(packing), context)


def _attempt(
    rewrite: Rewrite, model: ir.Model, context: Context, check: Checker | None
) -> tuple[ir.Model, RewriteReport]:
    changed, report = model.clone(), functools.partial(RewriteReport, rewrite.name, id=rewrite.id)
    try:
        outcome = rewrite.apply(changed, context)
    except Exception as error:  # a graph that we did not foresee should cost one rewrite, not the whole job
        return model, report(0, None, f"it failed on this graph: {first_line(error)}", True)
    if check and (failed := first_failed(check(changed))):
        return model, report(0, None, f"it broke the check at {failed.name}: {failed.note}", True)
    reason = "; ".join(filter(None, [outcome.reason, _DROP_PADDING if outcome.keeps_padding else ""]))
    return changed, report(outcome.count, outcome.candidates, reason)
