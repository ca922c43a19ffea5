"""GELU, however it is spelled: a chain of scalar arithmetic is recognised by the function that it computes."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np
import onnx_ir as ir

from onnxpress.graph.edit import Builder, attribute, constant, kind, operands, replace, sole_reader, tidy
from onnxpress.graph.operators import GELU
from onnxpress.graph.tensors import Array
from onnxpress.rewrites.rewrite import Context, Outcome, Rewrite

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


def raise_gelu(model: ir.Model, context: Context) -> Outcome:
    build, count = Builder(model), 0
    for node in list(model.graph):
        if kind(node) == "Gelu":
            by_tanh = attribute(node, "approximate", "none") == "tanh"
            replace(node.outputs[0], build.op(GELU, node.inputs[0], tanh=int(by_tanh)))
            count += 1
        elif kind(node) in ("Erf", "Tanh"):
            count += _raise_around(build, node)
    tidy(model)
    return Outcome(count)


def _raise_around(build: Builder, node: ir.Node) -> bool:
    by_tanh, end = kind(node) == "Tanh", node.outputs[0]
    for _ in range(_STEPS_AFTER):
        reader = sole_reader(end, *_ARITHMETIC)
        if reader is None:
            return False
        end = reader.outputs[0]
        x, values = _trace(end, _STEPS_BEFORE)
        if x is not None and np.allclose(values, _BY_TANH if by_tanh else _EXACT, rtol=0, atol=2e-6):
            replace(end, build.op(GELU, x, tanh=int(by_tanh)))
            return True
    return False


def _trace(value: ir.Value, steps: int) -> tuple[ir.Value | None, Array]:
    """The one value that `value` is a function of (None for a constant), and that function at `_POINTS`."""
    number, node = constant(value, 1), value.producer()
    if number is not None and number.ndim <= 1:
        return None, number.astype(np.float64)
    if steps and node is not None and kind(node) in _ARITHMETIC:
        traced = [_trace(source, steps - 1) for source in operands(node)]
        roots = {root for root, _ in traced if root is not None}
        if len(roots) == 1:
            with np.errstate(all="ignore"):
                return roots.pop(), _ARITHMETIC[kind(node)](*(values for _, values in traced))
    return value, _POINTS


REWRITE = Rewrite("GELU", raise_gelu)
