"""The quantization plan: which scheme each weight gets and why, and the report of how it ended up stored."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import onnx_ir as ir

from onnxpress.graph.dtypes import type_name
from onnxpress.graph.edit import FLOATS
from onnxpress.quantization.blocks import BlockFormat
from onnxpress.quantization.channels import ChannelFormat
from onnxpress.quantization.grid import Rounded, channels_and_depth
from onnxpress.quantization.settings import DEFAULT_BLOCK_SIZE, Settings
from onnxpress.quantization.sites import MIN_VALUES, Role, Weight
from onnxpress.results import WeightReport
from onnxpress.runtime.tensors import Array

# Quantizing a classifier's few columns or a token type table saves almost nothing, and affects every output.
_NARROW, _NARROW_MAX_VALUES = 32, 1 << 16

Format = ChannelFormat | BlockFormat


@dataclass(frozen=True)
class Activations:
    """How the input of an integer matmul is quantized to uint8."""

    zero_point: int = 128  # the integer that represents 0.0; lower where the input is mostly positive
    lowest: float | None = None  # the input never goes below this, so a token's scale needs only its maximum
    static_scale: float | None = None  # None gives each token a scale of its own


@dataclass(frozen=True)
class Range:
    """The static range of an activation between convolutions: q from 0 to 255 stands for `(q - zero_point) * scale`."""

    scale: float
    zero_point: int


@dataclass(frozen=True)
class Choice:
    scheme: str | None  # None leaves the weight in float
    reason: str = ""  # why `scheme` differs from the requested one
    # Calibration sets the next four fields.
    activations: Activations | None = None
    rounded: Rounded | None = None
    bias_shift: Array | None = None  # bias correction: cancels the mean rounding error
    ranges: Mapping[str, Range] = field(default_factory=dict)  # activation ranges for static int8, by value name
    format: Format | None = None  # by default, the scheme picks it from the weight's readers


Plan = dict[str, Choice]  # by the weight's name


def plain_plan(weights: Sequence[Weight], settings: Settings) -> Plan:
    """Choose each weight's scheme without calibration."""
    return {weight.name: _choose(weight, settings) for weight in weights}


def _choose(weight: Weight, settings: Settings) -> Choice:
    scheme, dtype = settings.precision.scheme, weight.value.dtype
    if dtype not in FLOATS:
        coded = dtype is not None and (dtype.is_integer() or dtype.is_floating_point()) and dtype.bitwidth <= 8
        return Choice(None, "already quantized" if coded else "not floating point")
    tensor = weight.tensor
    if objection := settings.filter.objection(weight.names):
        return Choice(None, objection)
    if weight.fragility:
        return Choice(None, weight.fragility)
    if scheme is None:
        return Choice(None, "already fp16" if dtype == ir.DataType.FLOAT16 else "")
    if weight.scales_a_table:
        return Choice(None, "the scales of an embedding table that is already quantized")
    if weight.other_readers:
        return Choice(None, f"read as it is by {', '.join(weight.other_readers)}")
    if any(site.dtype.bitwidth > 32 for site in weight.sites):
        return Choice(None, "computed in double precision")
    if tensor.size < MIN_VALUES:
        return Choice(None, "too small to gain size")
    if len(tensor.dims) == 2 and min(tensor.dims) < _NARROW and tensor.size <= _NARROW_MAX_VALUES:
        return Choice(None, "too narrow to gain size or speed")
    if weight.has(Role.DECODED) and scheme != "int8-weights":
        operators = sorted({site.node.op_type for site in weight.sites if site.role is Role.DECODED})
        choice = Choice("int8-weights", f"no fast and accurate {scheme} kernel for this {', '.join(operators)}")
    else:
        choice = Choice(scheme)
    if _least_size(weight, choice, settings) >= tensor.nbytes:
        return Choice(None, "its channels are so short that quantized values and scales would take more room")
    return choice


def in_blocks(weight: Weight, scheme: str | None, settings: Settings) -> bool:
    """Whether `weight` is quantized blockwise, and not per channel or per tensor."""
    if scheme != "int8-weights":
        return scheme == "int4"
    if settings.asked_granularity is None:
        return weight.has(Role.MATMUL)
    return settings.asked_granularity == "block" and (weight.has(Role.MATMUL) or not weight.has(Role.DECODED))


def _least_size(weight: Weight, choice: Choice, settings: Settings) -> int:
    """Return a lower bound on the bytes of the quantized values and scales, including block padding."""
    matrix, size = weight.matrix, 0
    for axis in weight.channel_axes:
        channels, depth = channels_and_depth(matrix, axis)
        if in_blocks(weight, choice.scheme, settings):
            block = settings.block_size or DEFAULT_BLOCK_SIZE
            size += channels * -(-depth // block) * ((block // 2 if choice.scheme == "int4" else block) + 2)
        else:
            size += channels * (depth + (0 if settings.granularity == "tensor" else 4))
    return size


def report_weights(
    weights: Sequence[Weight], plan: Plan, settings: Settings, stayed_wide: dict[str, str]
) -> tuple[WeightReport, ...]:
    """Report how each weight is stored. `weights` are those that `plan` was made for and has been applied to."""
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
