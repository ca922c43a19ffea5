"""The precisions that a user can ask for, and the file that each becomes in a bundle."""

from __future__ import annotations

from dataclasses import dataclass

from onnxpress.errors import unknown_choice

FOUR_BIT_LEEWAY = 4  # by default, four bits may disagree with the original this many times as much as eight


@dataclass(frozen=True)
class Precision:
    name: str
    file_name: str  # as Transformers.js spells it
    scheme: str | None = None  # how weights are quantized
    half: bool = False  # what is not quantized computes in fp16


FP32 = Precision("fp32", "model.onnx")
INT8 = Precision("int8", "model_quantized.onnx", "int8")
PRECISIONS = (
    FP32,
    INT8,
    Precision("int8-weights", "model_w8.onnx", "int8-weights"),
    Precision("int4", "model_q4.onnx", "int4"),
    Precision("int4-fp16", "model_q4f16.onnx", "int4", half=True),
    Precision("fp16", "model_fp16.onnx", half=True),
)


def find_precision(name: str) -> Precision:
    for precision in PRECISIONS:
        if precision.name == name:
            return precision
    raise unknown_choice("precision", name, (precision.name for precision in PRECISIONS))
