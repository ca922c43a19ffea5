"""Describe each matmul's weights, quantized as the plan says, as a linear layer of the fused engine."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxpress.compression.fusing.tensors import WrittenTensors
from onnxpress.graph.edit import Builder, operand, stored_tensor
from onnxpress.quantization.apply import stores_for
from onnxpress.quantization.blocks import BlockFormat
from onnxpress.quantization.plan import Plan
from onnxpress.quantization.schemes.int8 import INT8
from onnxpress.quantization.settings import Settings
from onnxpress.quantization.sites import Role, find_weights
from onnxpress.runtime.fused.program import Linear
from onnxpress.runtime.tensors import Array

_SCHEMES = (INT8.name, "int8-weights")  # precision fallback keeps a sensitive layer in int8-weights or in float


@dataclass(frozen=True)
class Layer:
    linear: Linear  # its input `x` is a placeholder, which the translation fills in
    input_factors: Array | None = None
    bias_shift: Array | None = None


class Layers:
    def __init__(self, model: ir.Model, plan: Plan, settings: Settings, written: WrittenTensors) -> None:
        self._plan, self._settings, self._written = plan, settings, written
        self._sites = {
            site.node: (weight, site)
            for weight in find_weights(model)
            for site in weight.sites
            if site.role is Role.MATMUL
        }
        self.at = functools.cache(self._layer)

    def _layer(self, matmul: ir.Node) -> Layer | None:
        if matmul not in self._sites:
            tensor = stored_tensor(matrix := operand(matmul, 1))
            is_matrix = tensor is not None and len(tensor.shape) == 2
            return Layer(Linear(0, self._written.describe(matrix), None, False, False)) if is_matrix else None
        weight, site = self._sites[matmul]
        choice, axis = self._plan[weight.name], site.channel_axis
        if choice.scheme is None:
            is_plain = weight.value.dtype in (ir.DataType.FLOAT, ir.DataType.FLOAT16)
            return Layer(Linear(0, self._written.describe(weight.value), None, not axis, False)) if is_plain else None
        # In an empty graph, the tensors get the names that they have in the written file.
        build = Builder(ir.Model(ir.Graph([], [], nodes=[]), ir_version=10))
        if choice.scheme not in _SCHEMES or not self._settings.symmetric:
            return None
        store = stores_for(build, weight, choice, self._settings)[axis]
        assert not isinstance(store.format, BlockFormat) or not store.format.for_dequantize
        codes, scales = map(self._written.describe, (store.stored.codes, store.stored.scale))
        shift = None if choice.bias_shift is None else np.asarray(choice.bias_shift, np.float32)
        return Layer(Linear(0, codes, scales, not axis, choice.scheme == INT8.name), store.factors, shift)
