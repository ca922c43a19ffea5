"""The interface of a quantization scheme."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

import onnx_ir as ir

from onnxpress.graph.edit import Builder
from onnxpress.quantization.activations import ActivationCoder
from onnxpress.quantization.plan import Format
from onnxpress.quantization.settings import Settings
from onnxpress.quantization.sites import Weight
from onnxpress.quantization.store import Store
from onnxpress.targets import Target


@dataclass(frozen=True)
class Multiplication:
    """The arguments for building one `input @ weight + bias`."""

    build: Builder
    target: Target
    store: Store
    dtype: ir.DataType  # of the input, the bias and the result
    input: ir.Value
    bias: ir.Value | None
    coder: ActivationCoder
    exact_input: bool  # a kernel must not round the input to eight bits, though that would be faster

    def plus_bias(self, value: ir.Value) -> ir.Value:
        return value if self.bias is None else self.build.op("Add", value, self.bias)


@dataclass(frozen=True)
class Scheme:
    name: str
    granularities: tuple[str, ...]  # the first is the default for linear layers
    format: Callable[[Weight, Settings], Format]
    multiply: Callable[[Multiplication], ir.Value]
    bits: int = 8  # bits per weight, not counting scales
    quantizes_activations: bool = False  # the graph holds integer matmuls, which only a CPU runs
    exact_input: bool = False  # kernels may round the activations only in a file whose accuracy is measured
    balances_inputs: bool = False  # see quantization/balancing.py
