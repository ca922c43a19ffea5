"""Quantize a matmul's input to uint8, with per-token or static scales, so that no token affects another."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxpress.graph.edit import GELU, MICROSOFT, Builder, made_by
from onnxpress.graph.shapes import Shapes
from onnxpress.quantization.plan import Activations

_NEVER_NEGATIVE = ("Relu", "Sigmoid", "Softmax")
# GELU dips only a little below zero, so most of the range can go to positive values.
_GELUS = ("Gelu", GELU, *(f"{MICROSOFT}.{name}" for name in ("Gelu", "BiasGelu", "FastGelu")))
_AFTER_GELU = Activations(zero_point=24, lowest=-0.171)


@dataclass(frozen=True)
class Codes:
    codes: ir.Value
    zero_point: np.uint8
    scale: ir.Value | float  # per token, or one static scale


def usual_activations(value: ir.Value) -> Activations:
    """How to quantize `value` without calibration, judging by the operator that produces it."""
    if made_by(value, *_NEVER_NEGATIVE):
        return Activations(zero_point=0, lowest=0)
    return _AFTER_GELU if made_by(value, *_GELUS) else Activations()


class ActivationCoder:
    """Quantizes each value once, however many matmuls read it."""

    def __init__(self, shapes: Shapes | None) -> None:
        self._shapes = shapes
        self._codes: dict[tuple[ir.Graph, ir.Value, Activations], Codes] = {}
        self._zero_points: dict[object, ir.Value] = {}

    def quantize(self, build: Builder, value: ir.Value, how: Activations) -> Codes:
        key = (build.graph, value, how)
        if key not in self._codes:
            self._codes[key] = self._quantize(build, value, how)
        return self._codes[key]

    def _quantize(self, build: Builder, value: ir.Value, how: Activations) -> Codes:
        zero = np.uint8(how.zero_point)
        if how.static_scale is not None:
            return Codes(build.op("QuantizeLinear", value, how.static_scale, zero), zero, how.static_scale)
        # An all-zero token gets scale 0 and arbitrary quantized values; its result is multiplied by that 0 again.
        scale = _token_scale(build, value, how)
        shape = self._shapes.of(value) if self._shapes else None
        if build.opset < 21 or shape is None or len(shape) < 2 or not isinstance(shape[-1], int):
            unit = build.op("Mul", value, build.op("Reciprocal", scale))
            return Codes(build.op("QuantizeLinear", unit, 1.0, zero), zero, scale)
        # With each token as one block, QuantizeLinear does the division itself, but needs a zero point per token.
        key = (build.graph, shape[:-1], how.zero_point)
        if key not in self._zero_points:
            fill = ir.Tensor(np.array([zero]))
            self._zero_points[key] = build.op("ConstantOfShape", build.op("Shape", scale), value=fill)
        codes = build.op("QuantizeLinear", value, scale, self._zero_points[key], axis=-1, block_size=shape[-1])
        return Codes(codes, zero, scale)


def _token_scale(build: Builder, value: ir.Value, how: Activations) -> ir.Value:
    """Build, for each token, the smallest scale that clips none of its values."""
    reach = 255 - how.zero_point
    if how.lowest is None and how.zero_point == 128:
        value = build.op("Abs", value)
    elif how.lowest is None:  # an asymmetric Abs: maps each negative to the positive that needs the same scale
        value = build.op("LeakyRelu", value, alpha=-reach / how.zero_point)
    scale = build.op("Mul", build.reduce("ReduceMax", value, -1), 1 / reach)
    return build.op("Max", scale, -how.lowest / how.zero_point) if how.lowest else scale
