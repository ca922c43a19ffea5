"""Put QuantizeLinear and DequantizeLinear around each step of the trunk, where runtimes fuse the three into one."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxpress.graph.convolutions import Convolution, convolution_at
from onnxpress.graph.edit import Builder, kind, replace
from onnxpress.graph.operators import ELEMENTWISE
from onnxpress.quantization.plan import Plan, Range
from onnxpress.quantization.qdq_region import Step, find_qdq_region
from onnxpress.quantization.schemes.int8_static import STATIC, store_constants

_COMPUTING = ELEMENTWISE - {"Identity", "Cast"}


@dataclass(frozen=True)
class _Coded:
    codes: ir.Value
    range: Range


def quantize_trunk(build: Builder, plan: Plan) -> None:
    chosen = {name: choice for name, choice in plan.items() if choice.scheme == STATIC}
    if not chosen:
        return
    ranges = {name: range for choice in chosen.values() for name, range in choice.ranges.items()}
    nodes = {node for node in build.graph if (found := convolution_at(node)) and found.name in chosen}
    steps = find_qdq_region(build.model, nodes)
    coded: dict[ir.Value, _Coded] = {}
    for step in steps:
        for index, value in enumerate(step.inputs):
            if value not in coded:
                coded[value] = _quantize(build, value, ranges[value.name or ""])
            step.node.replace_input_with(index, _dequantize(build, coded[value]))
        given = coded[step.inputs[0]].range
        if step.node in nodes:
            convolution = Convolution(step.node)
            store_constants(build, convolution, chosen[convolution.name], given.scale)
        elif kind(step.node) == "ReduceMean":  # only the other spelling has an integer kernel
            step.node.op_type = "GlobalAveragePool"
            step.node.attributes.clear()
            step.node.resize_inputs(1)
        for value in step.outputs:
            range = given if step.keeps_range else ranges[value.name or ""]
            coded[value] = _quantize(build, step.node.outputs[0] if _does_the_clamps(range, step) else value, range)
    for value in (value for step in steps for value in step.outputs):
        _leave_trunk(build, value, coded[value])


def _does_the_clamps(range: Range, step: Step) -> bool:
    return bool(step.clamps) and range.zero_point == 0 and 255 * range.scale <= step.ceiling * (1 + 1e-5)


def _quantize(build: Builder, value: ir.Value, range: Range) -> _Coded:
    return _Coded(build.op("QuantizeLinear", value, range.scale, np.uint8(range.zero_point)), range)


def _dequantize(build: Builder, coded: _Coded) -> ir.Value:
    result = build.op("DequantizeLinear", coded.codes, coded.range.scale, np.uint8(coded.range.zero_point))
    result.dtype = ir.DataType.FLOAT
    return result


def _leave_trunk(build: Builder, value: ir.Value, coded: _Coded) -> None:
    """Point what still reads `value` at its codes, since a step that had a float reader too would not be fused."""
    quantizer = coded.codes.producer()
    assert quantizer is not None
    source = quantizer.inputs[0]
    for node, index in tuple(value.uses()):
        if kind(node) in ("Shape", "Size"):
            node.replace_input_with(index, coded.codes)
        elif kind(node) in _COMPUTING:
            node.replace_input_with(index, _dequantize(build, coded))
    # Finding a float layer between DequantizeLinear and QuantizeLinear, ONNX Runtime would round its weights itself,
    # with one scale for them all. It looks through pools and reshapes for that, but not through arithmetic.
    steps = build.cast(coded.codes, ir.DataType.FLOAT)
    steps = build.op("Sub", steps, float(coded.range.zero_point)) if coded.range.zero_point else steps
    decoded = build.op("Mul", steps, coded.range.scale)
    decoded.dtype = ir.DataType.FLOAT
    replace(value, decoded)
    quantizer.replace_input_with(0, source)
