"""The whole way from a float graph to a precision."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

import onnx_ir as ir

from onnxpress.graph.dtypes import fill_dtypes
from onnxpress.quantization.half import apply_half
from onnxpress.quantization.half_plan import plan_half
from onnxpress.quantization.plan import Plan
from onnxpress.quantization.settings import Settings
from onnxpress.quantization.sites import Weight
from onnxpress.results import WeightReport

_FLOAT_NAMES = {"FLOAT": "fp32", "FLOAT16": "fp16", "BFLOAT16": "bf16", "DOUBLE": "fp64"}


def type_name(dtype: ir.DataType) -> str:
    return _FLOAT_NAMES.get(dtype.name, dtype.name.lower())


def to_half(model: ir.Model, settings: Settings, overflowing: Iterable[str] = ()) -> dict[str, str]:
    """Turn to fp16 what may, if the precision asks for it. Returns why each weight that did not turn stayed."""
    if not settings.precision.half:
        return {}
    fill_dtypes(model)
    plan = plan_half(model, settings.filter, overflowing)
    apply_half(model, plan)
    return plan.reasons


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
