"""Choose the engine for a bundle's file: the fused kernels wherever they can run, and otherwise ONNX Runtime."""

from __future__ import annotations

import logging
from collections.abc import Sequence
from dataclasses import dataclass

from onnxpress.disk.cache import keep, recall
from onnxpress.errors import OnnxpressError, unknown_choice
from onnxpress.runtime.bundle import Bundle
from onnxpress.runtime.fused.kernels.compiler import chosen_instructions, fingerprint, why_unavailable
from onnxpress.runtime.providers import is_cpu_only
from onnxpress.runtime.tensors import Runner
from onnxpress.runtime.verification import StoredAnswers

FUSED, ONNX_RUNTIME = ENGINES = ("fused", "onnxruntime")


@dataclass(frozen=True)
class EngineChoice:
    name: str
    reason: str = ""  # why the fused engine is not used; it can follow the word "because"


def choose_engine(bundle: Bundle, precision: str, providers: Sequence[str], asked: str | None) -> EngineChoice:
    if asked not in (None, *ENGINES):
        raise unknown_choice("engine", asked, ENGINES)
    if asked == ONNX_RUNTIME:
        return EngineChoice(ONNX_RUNTIME, "that engine was asked for")
    if reason := bundle.manifest.models[precision].why_not_fused:
        return without_kernels(reason, asked)
    if not is_cpu_only(providers):
        return without_kernels("the kernels run on the CPU, and another provider was asked for", asked)
    if reason := why_unavailable():
        return without_kernels(reason, asked)
    if not (instructions := chosen_instructions()).is_timed and asked != FUSED:
        reason = f"the speed of the kernels for {instructions.name} has not been measured; --engine fused uses them"
        return EngineChoice(ONNX_RUNTIME, reason)
    return EngineChoice(FUSED)


def without_kernels(reason: str, asked: str | None) -> EngineChoice:
    if asked == FUSED:
        raise OnnxpressError(f"The fused engine cannot run this file, because {reason}. Leave out --engine.")
    return EngineChoice(ONNX_RUNTIME, reason)


def why_distrusted(bundle: Bundle, precision: str, run: Runner) -> str:
    """Return why the kernels fail to reproduce the bundle's stored answers here, or "". A pass is cached."""
    files = [*bundle.model_files(precision), *bundle.fused_files(precision)]
    key = f"{fingerprint(chosen_instructions())} reproduces {[bundle.manifest.hashes[name] for name in files]}"
    if recall(key) is not None:
        return ""
    check = StoredAnswers(bundle).check(precision, run, is_fused=True)
    if check.passed:
        keep(key, b"")
        return ""
    reason = f"the kernels did not reproduce the bundle's stored answers on this machine: {check.note}"
    logging.getLogger("onnxpress").warning("The fused engine is not used, because %s.", reason)
    return reason
