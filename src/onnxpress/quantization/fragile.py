"""Find, from the graph's structure alone, the nodes that need fp32: power spectra and position angles.

A power spectrum spans more than 100 dB, and a logarithm then makes its quietest bins count as much as its largest.
An angle made from a position runs to thousands of radians, and must still be accurate to a fraction of a radian.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable

import onnx_ir as ir

from onnxpress.graph.edit import MICROSOFT, RESHAPES, kind, made_by, operand, operands, scalar, stored_tensor, subgraphs
from onnxpress.graph.tensors import chunked

_SPECTRUM = "it makes or filters a power spectrum, whose range needs fp32"
_ANGLES = "it makes angles from positions, which need fp32"

_LINEAR = frozenset({"MatMul", "Gemm", "Einsum", "Conv", "ConvTranspose"}) | {
    f"{MICROSOFT}.{name}" for name in ("FusedMatMul", "FusedGemm", "FusedConv")
}
_LAYERS = _LINEAR | {"LSTM", "GRU", "RNN", "MatMulInteger"}
_LAYERS |= {f"{MICROSOFT}.{name}" for name in ("MatMulNBits", "MatMulIntegerToFloat", "Attention")}
_MOVING = RESHAPES | {"Identity", "Cast", "Transpose", "Slice", "Split", "Gather", "Concat", "Pad", "Expand", "Tile"}
# Operators that may lie between a spectrum and a filter bank, or between the filter bank and a logarithm.
_SCALING = _MOVING | {"Add", "Sum", "Mul", "Div", "Pow", "Sqrt", "Abs", "Max", "Min", "Clip", "Where"}
_WHOLE = (ir.DataType.INT32, ir.DataType.INT64, ir.DataType.BOOL)
_FRONT_END_LAYERS = 3  # resampling, pre-emphasis and the Fourier transform may each be a convolution


def find_fragile(model: ir.Model) -> dict[ir.Node, str]:
    """Map each node that must stay in fp32 to the reason. Element types must have been filled in."""
    nodes = list(model.graph.all_nodes())
    flow = _Flow(nodes)
    # After more than one layer, a sine is a network's activation function, and its argument is small.
    angles = [operand(node, 0) for node in nodes if kind(node) in ("Sin", "Cos") and flow.layers(operand(node, 0)) <= 1]
    banks = [node for node in nodes if _is_filter_bank(node, flow)]

    def is_front_end(value: ir.Value) -> bool:
        between = value in flow.powers or value in flow.squares or made_by(value, *_MOVING) is not None
        return between or flow.layers(value) <= _FRONT_END_LAYERS

    spectra = {*banks, *_makers((value for bank in banks for value in operands(bank)), is_front_end, flow)}
    return dict.fromkeys(_makers(angles, lambda value: True, flow), _ANGLES) | dict.fromkeys(spectra, _SPECTRUM)


class _Flow:
    """A data-flow analysis of each value: whether it is constant, a square or a sum of squares, and its layer depth."""

    def __init__(self, nodes: Iterable[ir.Node]) -> None:
        self.squares: set[ir.Value] = set()
        self.powers: set[ir.Value] = set()  # sums of squares, and their roots
        self._layers: dict[ir.Value, int] = {}
        self._fixed: set[ir.Value] = set()
        for node in nodes:
            self._visit(node)

    def layers(self, value: ir.Value) -> int:
        """Return the most layers on any path to `value` from a graph input or an integer tensor."""
        return self._layers.get(value, 0)

    def is_fixed(self, value: ir.Value) -> bool:
        return value.const_value is not None or value in self._fixed

    def changing(self, node: ir.Node) -> list[ir.Value]:
        return [value for value in _real_operands(node) if not self.is_fixed(value)]

    def _visit(self, node: ir.Node) -> None:
        operator, changing = kind(node), self.changing(node)
        depth = max(map(self.layers, changing), default=0) + (operator in _LAYERS)
        self._layers.update(dict.fromkeys(node.outputs, depth))
        if not changing:
            # A constant stays constant when it is reshaped or broadcast, but not when token ids choose its rows.
            deciding = operands(node)[:1] if operator in (*RESHAPES, "Expand", "Tile") else operands(node)
            if all(map(self.is_fixed, deciding)) and not any(subgraphs(node)):
                self._fixed.update(node.outputs)
            return
        squared = all(value in self.squares for value in changing)
        adds_up = operator in ("ReduceSum", "ReduceMean") or (operator in ("Add", "Sum") and len(changing) > 1)
        if (
            operator in ("ReduceL2", "ReduceSumSquare", "STFT", "DFT")
            or (squared and adds_up)
            or (operator in _SCALING | {"ReduceSum", "ReduceMean"} and all(value in self.powers for value in changing))
        ):
            self.powers.update(node.outputs)
        elif _is_square(node) or (squared and operator in _MOVING):
            self.squares.update(node.outputs)


def _real_operands(node: ir.Node) -> list[ir.Value]:
    """The node's inputs other than shapes, indices and conditions."""
    return [value for value in operands(node) if not _is_whole(value)]


def _is_whole(value: ir.Value) -> bool:
    return isinstance(value.type, ir.TensorType) and value.type.dtype in _WHOLE


def _is_square(node: ir.Node) -> bool:
    if kind(node) == "Pow":
        exponent = operand(node, 1)
        return scalar(operand(cast, 0) if (cast := made_by(exponent, "Cast", "CastLike")) else exponent) == 2
    return kind(node) == "Mul" and node.inputs[0] is node.inputs[1]


def _is_filter_bank(node: ir.Node, flow: _Flow) -> bool:
    """Whether `node` applies a constant matrix to a sum of squares, or a non-negative one ahead of a logarithm."""
    sides = operands(node)[:2]
    filters = [value for value in sides if flow.is_fixed(value)]
    if kind(node) not in _LINEAR or len(filters) != 1:
        return False
    if any(value in flow.powers for value in sides):
        return True
    return _ends_in_log(node.outputs[0], flow) and _is_never_negative(filters[0])


def _ends_in_log(start: ir.Value, flow: _Flow) -> bool:
    seen, pending = {start}, [start]
    while pending:
        value = pending.pop()
        for node in value.consumers():
            if kind(node) == "Log":
                return True
            if kind(node) in _SCALING and flow.changing(node) == [value]:
                pending += [output for output in node.outputs if output not in seen]
                seen.update(node.outputs)
    return False


def _is_never_negative(value: ir.Value) -> bool:
    while node := made_by(value, *_MOVING):
        value = operand(node, 0)
    stored = stored_tensor(value)
    if stored is None:
        return False
    tensor = chunked(stored)
    return all((tensor.read(rows) >= 0).all() for rows in tensor.bands())


def _makers(ends: Iterable[ir.Value], goes_on: Callable[[ir.Value], bool], flow: _Flow) -> set[ir.Node]:
    """Find the nodes that compute `ends`, going back through constants and the values that `goes_on` accepts."""
    found: set[ir.Node] = set()
    pending = list(ends)
    while pending:
        value = pending.pop()
        node = value.producer()
        if node is not None and node not in found:
            found.add(node)
            sources = [*_real_operands(node), *(output for graph in subgraphs(node) for output in graph.outputs)]
            pending += [source for source in sources if goes_on(value) or flow.is_fixed(source)]
    return found
