"""What happens to each weight, and why."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from onnxpress.graph.edit import FLOATS
from onnxpress.graph.tensors import Array
from onnxpress.quantization.grid import Rounded
from onnxpress.quantization.settings import Settings
from onnxpress.quantization.sites import Role, Weight

# A classifier's few columns, or a table of token types: quantizing them saves nothing, and every answer feels it.
_NARROW, _NARROW_MAX_VALUES = 32, 1 << 16


@dataclass(frozen=True)
class Activations:
    """How the input of an integer product becomes eight bits."""

    zero_point: int = 128  # the code for 0.0: lower where the input is mostly positive
    fixed_scale: float | None = None  # None gives each token a scale of its own


@dataclass(frozen=True)
class Choice:
    scheme: str | None  # None leaves the weight in float
    reason: str = ""  # why that is not the scheme asked for
    # What calibration adds:
    activations: Activations | None = None
    rounded: Rounded | None = None
    bias_shift: Array | None = None  # takes out the mean error that rounding leaves


Plan = dict[str, Choice]  # by the weight's name


def plain_plan(weights: Sequence[Weight], settings: Settings) -> Plan:
    """The plan that needs no data."""
    return {weight.name: _choose(weight, settings) for weight in weights}


def _choose(weight: Weight, settings: Settings) -> Choice:
    scheme, tensor = settings.precision.scheme, weight.tensor
    if tensor.dtype not in FLOATS:
        return Choice(None, "already quantized" if tensor.dtype.bitwidth <= 8 else "not floating point")
    if objection := settings.filter.objection(weight.names):
        return Choice(None, objection)
    if scheme is None:
        return Choice(None)
    if weight.other_readers:
        return Choice(None, f"read as it is by {', '.join(weight.other_readers)}")
    if any(site.dtype.bitwidth > 32 for site in weight.sites):
        return Choice(None, "computed in double precision")
    if len(tensor.dims) == 2 and min(tensor.dims) < _NARROW and tensor.size <= _NARROW_MAX_VALUES:
        return Choice(None, "too narrow to gain size or speed")
    if weight.has(Role.DECODED) and scheme != "int8-weights":
        operators = sorted({site.node.op_type for site in weight.sites if site.role is Role.DECODED})
        return Choice("int8-weights", f"no fast and accurate {scheme} kernel for this {', '.join(operators)}")
    return Choice(scheme)
