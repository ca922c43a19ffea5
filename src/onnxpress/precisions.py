"""The precisions that a user can ask for, and the file that each becomes, and which file is the default."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass

from onnxpress.errors import unknown_choice
from onnxpress.results import BuildResult


@dataclass(frozen=True)
class Precision:
    name: str
    file_name: str  # as Transformers.js spells it
    share: float  # of the fp32 size, about; blocks come with a scale each
    scheme: str | None = None  # how weights are quantized
    half: bool = False  # what is not quantized computes in fp16
    leeway: int = 1  # by default it may disagree with the original this many times as much as int8


FP32 = Precision("fp32", "model.onnx", 1)
INT8 = Precision("int8", "model_quantized.onnx", 1 / 4, "int8")
PRECISIONS = (
    FP32,
    INT8,
    Precision("int8-weights", "model_w8.onnx", 9 / 32, "int8-weights"),
    Precision("int4", "model_q4.onnx", 5 / 32, "int4", leeway=4),
    Precision("int4-fp16", "model_q4f16.onnx", 9 / 64, "int4", half=True, leeway=4),
    Precision("fp16", "model_fp16.onnx", 1 / 2, half=True),
)


Verdicts = Mapping[str, bool | None]  # by precision; None for a file that was not checked


def verdicts_of(result: BuildResult) -> Verdicts:
    """A fault in the graph that all the files are made from, or in their processor, fails each of them."""
    is_sound = all(check.passed is not False for check in (*result.checks, *result.library_checks))
    return {file.precision: is_sound and file.passed for file in result.files}


def best_checked(verdicts: Verdicts) -> list[str]:
    """Those that passed, or else those that were not checked, or else all."""
    passed = [precision for precision, verdict in verdicts.items() if verdict]
    return passed or [precision for precision, verdict in verdicts.items() if verdict is None] or list(verdicts)


def default_file(verdicts: Verdicts) -> str:
    """The one to use when none is named: the first of the best, passing over fp32 if there is another."""
    return next((name for name in best_checked(verdicts) if name != FP32.name), FP32.name)


def find_precision(name: str) -> Precision:
    for precision in PRECISIONS:
        if precision.name == name:
            return precision
    raise unknown_choice("precision", name, (precision.name for precision in PRECISIONS))
