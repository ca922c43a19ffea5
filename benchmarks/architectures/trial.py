"""Build one architecture as a user would, and hold the files to a model that the build never touched."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from unittest import mock

import numpy as np
import torch
import transformers
from torch.onnx._internal.exporter._registration import ONNXRegistry

import onnxpress
from benchmarks.architectures.catalogue import Architecture, find
from benchmarks.architectures.checkpoints import random_pixels, save_checkpoint
from benchmarks.architectures.outcome import Outcome, Share, Status
from benchmarks.architectures.shrinking import POSITIONS
from onnxpress.errors import OnnxpressError, first_line, quiet
from onnxpress.evaluation.checks import CLOSE_DB, output_db
from onnxpress.results import BuildResult, RewriteReport
from onnxpress.rewrites import attention, padding
from onnxpress.runtime.session import Session
from onnxpress.runtime.tensors import sqnr

SANE_INT8_DB = 15.0  # a wrong scale or a swapped axis gives about 0
_SAMPLES = 20  # a third of them calibrate, and static scales need a few different pictures
_ALIKE_DB = 40.0  # if different inputs' answers were closer than this, agreement would mean little
_operator_table = functools.cache(ONNXRegistry.from_torchlib)


def try_architecture(name: str, folder: Path) -> Outcome:
    began = time.process_time()
    architecture = find(name)
    try:
        outcome = _outcome(architecture, folder)
    except Exception as error:  # whatever it is, it is this architecture's result
        traceback.print_exc()
        outcome = Outcome(name, Status.CRASHED, reason=f"{type(error).__name__}: {first_line(error)}")
    return dataclasses.replace(outcome, task=architecture.task, seconds=time.process_time() - began)


def _outcome(architecture: Architecture, folder: Path) -> Outcome:
    name, checkpoint = architecture.name, folder / "model"
    if architecture.left_out:
        return Outcome(name, Status.LEFT_OUT, reason=architecture.left_out)
    transformers.utils.logging.disable_progress_bar()
    try:
        with quiet():
            save_checkpoint(architecture, checkpoint)
    except ImportError as error:
        return Outcome(name, Status.LEFT_OUT, reason=" ".join(first_line(error).partition(" but ")[0].split()[1:]))
    try:
        with _without_waiting():
            result = onnxpress.build(
                checkpoint,
                folder / "bundle",
                task=architecture.task,
                precision=["fp32", "int8"],
                samples=_SAMPLES * (2 if architecture.sees else 1),  # each picture comes in two lights
                min_agreement=0,  # random classes are near ties; the distance in dB is judged below
                search_seconds=0,
            )
    except OnnxpressError as error:
        return Outcome(name, Status.REFUSED, reason=str(error).replace(str(checkpoint), "MODEL"))
    status, reason = _verdict(architecture, checkpoint, result)
    reports = {report.id: report for report in result.rewrites}
    return Outcome(
        name,
        status,
        reason=reason,
        attention=_share(reports[attention.REWRITE.id]),
        padding=_share(reports[padding.REWRITE.id]),
        fused=Share(
            *result.files[1].fused_layers, result.files[1].why_not_fused * bool(reports[attention.REWRITE.id].count)
        ),
        backed_off=tuple(f"{report.name}: {report.reason}" for report in result.rewrites if report.backed_off),
        notes=_notes(result),
        fp32_db=result.files[0].fidelity.db,
        int8_db=result.files[1].fidelity.db,
    )


@contextlib.contextmanager
def _without_waiting() -> Iterator[None]:
    """A tiny model's speed tells nothing, and torch's table of operators need not be made anew for each export."""
    with (
        mock.patch("onnxpress.evaluation.evaluator._TIMING_SECONDS", 0),
        mock.patch.object(ONNXRegistry, "from_torchlib", staticmethod(_operator_table)),
    ):
        yield


def _notes(result: BuildResult) -> tuple[str, ...]:
    checks = (*result.files[0].checks, *result.library_checks)
    unmade = {f"{check.name}: {check.note}" for check in checks if check.passed is None}
    unmade |= set() if result.library_checks else {f"raw inputs: {result.library}"}
    return *(note for note in result.notes if "sample" not in note), *(f"Not checked: {n}." for n in sorted(unmade))


def _share(report: RewriteReport) -> Share:
    return Share(report.count, report.candidates or 0, report.reason)


def _verdict(architecture: Architecture, checkpoint: Path, result: BuildResult) -> tuple[Status, str]:
    fp32, int8 = result.files
    checks = [*result.checks, *result.library_checks, *fp32.checks, *int8.checks]
    if not result.passed:
        failed = next(check for check in checks if check.passed is False)
        return Status.FALLS_SHORT, f"It fails the check '{failed.name}': {failed.note}"
    if not any(check.passed for check in result.checks):  # and with a budget, such a build misses it
        return Status.FALLS_SHORT, f"No check can be made: {result.checks[0].note}."
    if not any(weight.stored_as.startswith("int8") for weight in int8.weights):
        return Status.WRONG, "No weight is in int8."
    if int8.fidelity.db < SANE_INT8_DB:
        return Status.FALLS_SHORT, f"fp32 passes, but without a search int8 is at only {int8.fidelity.db:.0f} dB."
    fault = _second_opinion(architecture, checkpoint, result.bundle / fp32.path)
    return (Status.WRONG, fault) if fault else (Status.BUILDS, "")


def _second_opinion(architecture: Architecture, checkpoint: Path, file: Path) -> str:
    """On a freshly loaded model and at yet another shape, since a model may change itself while it is traced."""
    session, sides = Session(file, threads=1), (onnxpress.inspect(file).inputs[0].shape or ())[2:]
    feed = {"pixel_values": random_pixels(5, *sides).numpy()} if architecture.sees else _ragged_text()
    with torch.no_grad(), quiet():
        model = getattr(transformers, architecture.class_name).from_pretrained(checkpoint)
        given = {name: torch.from_numpy(array) for name, array in feed.items() if name != "token_type_ids"}
        results = model(**given, return_dict=True)
    name, actual = next(iter(session(feed).items()))
    candidates = [results[name]] if name in results else _poolings(results)
    db = max(output_db(expected.numpy(), actual, feed) for expected in candidates)
    if db < CLOSE_DB:
        return f"fp32 is {db:.0f} dB from a freshly loaded model."
    alike = sqnr([actual[:-1]], [actual[1:]])
    return f"Different inputs' answers are {alike:.0f} dB alike, so mistakes could hide." if alike > _ALIKE_DB else ""


def _poolings(results: dict[str, torch.Tensor]) -> list[torch.Tensor]:
    if results.get("pooler_output") is not None:
        return [results["pooler_output"].flatten(1)]
    hidden = results["last_hidden_state"]
    return [hidden[:, 0] if hidden.dim() == 3 else hidden.flatten(2).mean(2)]


def _ragged_text() -> dict[str, np.ndarray]:
    length = POSITIONS - 19
    mask = (np.arange(length) < np.array([length, 3, 37, 18, 50, 32])[:, None]).astype(np.int64)
    ids = np.where(mask, np.random.default_rng(0).integers(5, 70, mask.shape), 1)
    return {"input_ids": ids, "attention_mask": mask, "token_type_ids": np.zeros_like(ids)}
