"""Fuse GELU. A chain of scalar arithmetic is recognised by evaluating it, so any decomposition matches."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from onnxpress.graph.edit import (
    GELU,
    Builder,
    attribute,
    constant,
    kind,
    made_by,
    operands,
    replace,
    sole_reader,
)
from onnxpress.rewrites.rewrite import Context, Outcome, Rewrite
from onnxpress.runtime.tensors import Array

_erf = np.vectorize(math.erf)
_ARITHMETIC: dict[str, Callable[..., Array]] = {
    "Add": np.add,
    "Mul": np.multiply,
    "Div": np.divide,
    "Pow": np.power,
    "Erf": _erf,
    "Tanh": np.tanh,
}
_POINTS = np.linspace(-6, 6, 49)
_EXACT = _POINTS / 2 * (1 + _erf(_POINTS / math.sqrt(2)))
_BY_TANH = _POINTS / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (_POINTS + 0.044715 * _POINTS**3)))
_STEPS_AFTER, _STEPS_BEFORE = 3, 10


def fuse_gelu(model: ir.Model, context: Context) -> Outcome:
    build, count = Builder(model), 0
    for node in list(model.graph):
        if kind(node) == "Gelu":
            by_tanh = attribute(node, "approximate", "none") == "tanh"
            replace(node.outputs[0], build.op(GELU, node.inputs[0], tanh=int(by_tanh)))
            count += 1
        elif kind(node) in ("Erf", "Tanh"):
            count += _fuse_around(build, node)
    return Outcome(count)


def _fuse_around(build: Builder, node: ir.Node) -> bool:
    by_tanh, end = kind(node) == "Tanh", node.outputs[0]
    for _ in range(_STEPS_AFTER):
        reader = sole_reader(end, *_ARITHMETIC)
        if reader is None:
            return False
        end = reader.outputs[0]
        for x in _arithmetic_behind(node):
            values = _at_points(end, x, _STEPS_BEFORE)
            if values is not None and np.allclose(values, _BY_TANH if by_tanh else _EXACT, rtol=0, atol=2e-6):
                replace(end, build.op(GELU, x, tanh=int(by_tanh)))
                return True
    return False


def _arithmetic_behind(node: ir.Node) -> list[ir.Value]:
    """List the values that could be GELU's input, nearest to `node` first."""
    found: list[ir.Value] = []
    nodes = [node]
    for _ in range(_STEPS_BEFORE):
        values = dict.fromkeys(value for reader in nodes for value in operands(reader) if value.const_value is None)
        found += [value for value in values if value not in found]
        nodes = [source for value in values if (source := made_by(value, *_ARITHMETIC))]
    return found


def _at_points(value: ir.Value, x: ir.Value, steps: int) -> Array | None:
    """Evaluate `value` at `x = _POINTS`. Return None if it depends on anything but `x` and scalar constants."""
    if value is x:
        return _POINTS
    number, node = constant(value, 1), made_by(value, *_ARITHMETIC)
    if number is not None and number.ndim <= 1:
        return number.astype(np.float64)
    if node is None or not steps:
        return None
    inputs = []
    for source in operands(node):
        if (values := _at_points(source, x, steps - 1)) is None:
            return None
        inputs.append(values)
    with np.errstate(all="ignore"):
        return _ARITHMETIC[kind(node)](*inputs)


REWRITE = Rewrite("gelu", "GELU", fuse_gelu)
