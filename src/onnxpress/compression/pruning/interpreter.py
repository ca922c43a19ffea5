"""Run the blocks of an ONNX graph in PyTorch: for gradients, and to stop at any value while weights are refitted."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import onnx_ir as ir
import torch
from torch.nn import functional

from onnxpress.graph.edit import (
    ATTENTION,
    GELU,
    MICROSOFT,
    RMS_NORM,
    ROTARY,
    attribute,
    is_used,
    kind,
    operands,
    stored_tensor,
    transpose_order,
)

Tensor = Any
_Operator = Callable[..., Tensor]  # takes the node, then its input tensors


def after(model: ir.Model, starts: Iterable[ir.Node]) -> list[ir.Node]:
    """Return `starts` and all the nodes downstream of them, not following Shape nodes."""
    found = set(starts)
    for node in model.graph:
        if kind(node) != "Shape" and any(value.producer() in found for value in operands(node)):
            found.add(node)
    return [node for node in model.graph if node in found]


def needed_from_outside(nodes: Sequence[ir.Node]) -> list[ir.Value]:
    """Return the non-constant inputs of `nodes`, such as embeddings and masks, which ONNX Runtime has to compute."""
    inside = set(nodes)
    values = (value for node in nodes for value in operands(node) if value.producer() not in inside)
    return list(dict.fromkeys(value for value in values if stored_tensor(value) is None))


def unknown_operators(nodes: Iterable[ir.Node]) -> list[str]:
    return sorted({kind(node) for node in nodes} - set(_OPERATORS))


class Weights(dict[ir.Value, Tensor]):
    """A graph's weights as PyTorch tensors, read when they are first needed."""

    def __init__(self, rounds: bool = False) -> None:
        """With `rounds`, linear layers multiply in bfloat16 on a processor where that is several times as fast."""
        self._rounded = functools.cache(torch.Tensor.bfloat16)
        self.rounds = rounds and bool(torch.cpu.get_capabilities().get("avx512_bf16"))

    def times(self, x: Tensor, weight: Tensor) -> Tensor:
        return (x.bfloat16() @ self._rounded(weight)).float()

    def __missing__(self, value: ir.Value) -> Tensor:
        assert value.const_value is not None
        return self.setdefault(value, torch.from_numpy(np.array(value.const_value.numpy(), order="C")))


class Run:
    """The lazy evaluation of a graph on one batch. Values are computed on demand, and freed after their last use."""

    def __init__(self, weights: Weights, given: Mapping[str, Tensor], kept: Iterable[ir.Value] = ()) -> None:
        self._weights, self._given, self._kept = weights, given, set(kept)
        self._values: dict[ir.Value, Tensor] = {}
        self._uses: Counter[ir.Value] = Counter()

    def __getitem__(self, wanted: ir.Value) -> Tensor:
        pending = [wanted]
        while pending:
            node = pending[-1].producer()
            if self._known(pending[-1]) is not None or node is None:
                pending.pop()
            elif missing := [value for value in operands(node) if self._known(value) is None]:
                pending.append(missing[0])
            else:
                self._compute(node)
        return self._known(wanted)

    def _known(self, value: ir.Value | None) -> Tensor:
        if value is None:
            return None
        if stored_tensor(value) is not None:
            return self._weights[value]
        return self._values.get(value, self._given.get(value.name or ""))

    def _compute(self, node: ir.Node) -> None:
        is_rounded = self._weights.rounds and kind(node) == "MatMul" and stored_tensor(node.inputs[1]) is not None
        operator = _plain(self._weights.times) if is_rounded else _OPERATORS[kind(node)]
        results = operator(node, *map(self._known, node.inputs))
        several = results if isinstance(results, tuple) else (results,)
        self._values |= {value: result for value, result in zip(node.outputs, several, strict=False) if is_used(value)}
        for value in operands(node):
            self._uses[value] += 1
            if self._uses[value] == len(value.uses()) and value not in self._kept and not value.is_graph_output():
                self._values.pop(value, None)


def _attention(
    node: ir.Node, query: Tensor, key: Tensor, value: Tensor, bias: Tensor = None, real: Tensor = None
) -> Tensor:
    heads, group = attribute(node, "heads"), attribute(node, "group")
    query = query.unflatten(2, (heads, -1)).transpose(1, 2)
    key, value = (
        x.unflatten(2, (heads // group, -1)).transpose(1, 2).repeat_interleave(group, 1) for x in (key, value)
    )
    scores = query @ key.transpose(2, 3) * attribute(node, "scale") + (0 if bias is None else bias)
    if real is not None:
        scores = scores.masked_fill(~real[:, None, None], torch.finfo(scores.dtype).min)
    return (scores.softmax(-1) @ value).transpose(1, 2).flatten(2)


def _rotary(node: ir.Node, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    first, second = x.unflatten(2, (attribute(node, "heads"), -1)).chunk(2, -1)
    cos, sin = cos[:, :, None], sin[:, :, None]
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1).flatten(2)


def _layer_norm(node: ir.Node, x: Tensor, gain: Tensor, shift: Tensor = None) -> Tensor:
    shape = x.shape[attribute(node, "axis", -1) :]
    return functional.layer_norm(x, shape, gain.expand(shape), shift, attribute(node, "epsilon", 1e-5))


def _reshape(node: ir.Node, x: Tensor, shape: Tensor) -> Tensor:
    copies = not attribute(node, "allowzero", 0)
    return x.reshape([x.shape[axis] if copies and not size else size for axis, size in enumerate(shape.tolist())])


def _unsqueeze(node: ir.Node, x: Tensor, axes: Tensor) -> Tensor:
    places = sorted(axis % (x.ndim + axes.numel()) for axis in axes.reshape(-1).tolist())
    return functools.reduce(torch.unsqueeze, places, x)


def _slice(
    node: ir.Node, x: Tensor, starts: Tensor, stops: Tensor, axes: Tensor = None, steps: Tensor = None
) -> Tensor:
    for index, (start, stop) in enumerate(zip(starts.tolist(), stops.tolist(), strict=True)):
        axis, step = index if axes is None else int(axes[index]), 1 if steps is None else int(steps[index])
        x = x.index_select(axis, torch.tensor(range(x.shape[axis])[start:stop:step], dtype=torch.int64))
    return x


def _split(node: ir.Node, x: Tensor, sizes: Tensor = None) -> Tensor:
    axis = attribute(node, "axis", 0)
    return x.chunk(len(node.outputs), axis) if sizes is None else x.split(sizes.tolist(), axis)


def _gather(node: ir.Node, x: Tensor, indices: Tensor) -> Tensor:
    return x[(*[slice(None)] * (attribute(node, "axis", 0) % x.ndim), indices.long())]


def _gather_elements(node: ir.Node, x: Tensor, indices: Tensor) -> Tensor:
    axis = attribute(node, "axis", 0)
    return x.gather(axis, indices.long() % x.shape[axis])


def _gather_nd(node: ir.Node, x: Tensor, indices: Tensor) -> Tensor:
    count = attribute(node, "batch_dims", 0)
    rows = [torch.arange(x.shape[axis]).reshape(-1, *[1] * (indices.ndim - 2 - axis)) for axis in range(count)]
    return x[(*rows, *indices.long().unbind(-1))]


def _pad(node: ir.Node, x: Tensor, pads: Tensor, value: Tensor = None) -> Tensor:
    return functional.pad(
        x, pads.reshape(2, -1).T.flip(0).flatten().tolist(), value=0 if value is None else float(value)
    )


def _gemm(node: ir.Node, a: Tensor, b: Tensor, c: Tensor = None) -> Tensor:
    product = (a.T if attribute(node, "transA", 0) else a) @ (b.T if attribute(node, "transB", 0) else b)
    return product * attribute(node, "alpha", 1.0) + (0 if c is None else c * attribute(node, "beta", 1.0))


def _reduction(reduce: Callable[..., Tensor]) -> _Operator:
    def run(node: ir.Node, x: Tensor, axes: Tensor = None) -> Tensor:
        along = attribute(node, "axes") or (range(x.ndim) if axes is None else axes.reshape(-1).tolist())
        return reduce(x, dim=tuple(along), keepdim=bool(attribute(node, "keepdims", 1)))

    return run


def _plain(function: Callable[..., Tensor]) -> _Operator:
    return lambda node, *inputs: function(*inputs)


_SAME_NAME = "Add Sub Mul Div Pow Abs Neg Sqrt Exp Log Erf Tanh Sigmoid Relu Reciprocal Where MatMul Less Greater IsNaN"
_OPERATORS: dict[str, _Operator] = {
    **{name: _plain(getattr(torch, name.lower())) for name in _SAME_NAME.split()},
    **{f"Reduce{name}": _reduction(reduce) for name, reduce in (("Sum", torch.sum), ("Mean", torch.mean))},
    "ReduceMax": _reduction(torch.amax),
    "ReduceL2": _reduction(torch.linalg.vector_norm),
    "Identity": _plain(lambda x: x),
    "Max": _plain(lambda *inputs: functools.reduce(torch.maximum, inputs)),
    "Clip": _plain(lambda x, low=None, high=None: x.clamp(low, high)),
    "Softplus": _plain(functional.softplus),
    "HardSwish": _plain(functional.hardswish),
    "Swish": lambda node, x: x * torch.sigmoid(x * attribute(node, "alpha", 1.0)),
    "LeakyRelu": lambda node, x: functional.leaky_relu(x, attribute(node, "alpha", 0.01)),
    f"{MICROSOFT}.QuickGelu": lambda node, x: x * torch.sigmoid(x * attribute(node, "alpha", 1.702)),
    GELU: lambda node, x: functional.gelu(x, approximate="tanh" if attribute(node, "tanh") else "none"),
    "Softmax": lambda node, x: x.softmax(attribute(node, "axis", -1)),
    "LogSoftmax": lambda node, x: x.log_softmax(attribute(node, "axis", -1)),
    "LpNormalization": lambda node, x: functional.normalize(x, attribute(node, "p", 2), attribute(node, "axis", -1)),
    "LayerNormalization": _layer_norm,
    RMS_NORM: lambda node, x, gain: functional.rms_norm(x, x.shape[-1:], eps=attribute(node, "epsilon")) * gain,
    "Cast": lambda node, x: x.to(torch.from_numpy(np.zeros(0, ir.DataType(attribute(node, "to")).numpy())).dtype),
    "Transpose": lambda node, x: x.permute(*transpose_order(node, x.ndim)),
    "Concat": lambda node, *inputs: torch.cat(inputs, attribute(node, "axis")),
    "Expand": _plain(lambda x, shape: x.expand(torch.broadcast_shapes(x.shape, tuple(shape.tolist())))),
    "Squeeze": _plain(lambda x, axes=None: x.squeeze() if axes is None else x.squeeze(axes.reshape(-1).tolist())),
    "Flatten": lambda node, x: x.reshape(x.shape[: attribute(node, "axis", 1)].numel(), -1),
    "Unsqueeze": _unsqueeze,
    "Reshape": _reshape,
    "Slice": _slice,
    "Split": _split,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Pad": _pad,
    "Gemm": _gemm,
    ATTENTION: _attention,
    ROTARY: _rotary,
}
