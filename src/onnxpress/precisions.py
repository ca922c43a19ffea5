"""The precisions that a user can ask for, their file names, and the choice of a bundle's default file."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from onnxpress.errors import unknown_choice
from onnxpress.results import BuildResult


@dataclass(frozen=True)
class Precision:
    name: str
    file_name: str  # as Transformers.js spells it
    share: float  # the approximate fraction of the fp32 size, counting per-block scales
    scheme: str | None = None  # how weights are quantized
    half: bool = False  # what is not quantized computes in fp16
    leeway: int = 1  # its default budget allows this many times the disagreement that int8's does


FP32 = Precision("fp32", "model.onnx", 1)
INT8 = Precision("int8", "model_quantized.onnx", 1 / 4, "int8")
# The default when the model is never run, so that int8's rounding or an overflow of fp16 would go unnoticed.
SAFE_UNCHECKED = Precision("int8-weights", "model_w8.onnx", 9 / 32, "int8-weights")
PRECISIONS = (
    FP32,
    INT8,
    SAFE_UNCHECKED,
    Precision("int4", "model_q4.onnx", 5 / 32, "int4", leeway=4),
    Precision("int4-fp16", "model_q4f16.onnx", 9 / 64, "int4", half=True, leeway=4),
    Precision("fp16", "model_fp16.onnx", 1 / 2, half=True),
)


Verdicts = Mapping[str, bool | None]  # whether each precision passed its checks; None if it was not checked


def verdicts_of(result: BuildResult) -> Verdicts:
    """Return whether each file passed. A failed check of the shared graph or of the processor fails every file."""
    is_sound = all(check.passed is not False for check in (*result.checks, *result.library_checks))
    return {file.precision: is_sound and file.passed for file in result.files}


def best_checked(verdicts: Verdicts) -> list[str]:
    """Return the precisions that passed, or else the unchecked ones, or else all of them."""
    passed = [precision for precision, verdict in verdicts.items() if verdict]
    return passed or [precision for precision, verdict in verdicts.items() if verdict is None] or list(verdicts)


def default_file(verdicts: Verdicts) -> str:
    """Return the default precision: the first of `best_checked` other than fp32, or else fp32."""
    return next((name for name in best_checked(verdicts) if name != FP32.name), FP32.name)


def find_precision(name: str) -> Precision:
    for precision in PRECISIONS:
        if precision.name == name:
            return precision
    raise unknown_choice("precision", name, (precision.name for precision in PRECISIONS))
