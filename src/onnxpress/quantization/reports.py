"""Say how each weight ended up stored, and why."""

from __future__ import annotations

from collections.abc import Sequence

import onnx_ir as ir

from onnxpress.graph.dtypes import type_name
from onnxpress.quantization.plan import Plan
from onnxpress.quantization.settings import Settings
from onnxpress.quantization.sites import Weight
from onnxpress.results import WeightReport


def report_weights(
    weights: Sequence[Weight], plan: Plan, settings: Settings, stayed_wide: dict[str, str]
) -> tuple[WeightReport, ...]:
    """`weights` are those that `plan` was made for, in the graph that it has since been applied to."""
    reports = []
    for weight in weights:
        choice, tensor = plan[weight.name], weight.value.const_value
        assert tensor is not None
        reason = choice.reason
        if choice.scheme is None and settings.precision.half and tensor.dtype != ir.DataType.FLOAT16:
            kept = f"read by an operator that stays in {type_name(tensor.dtype)}"
            reason = stayed_wide.get(weight.name) or reason or kept
        reports.append(
            WeightReport(weight.name, tuple(tensor.shape.numpy()), choice.scheme or type_name(tensor.dtype), reason)
        )
    return tuple(reports)
