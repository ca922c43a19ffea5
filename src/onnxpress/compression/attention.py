"""Calibrate attention for int8: find the layers that it would speed up, and the range of each of their channels."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import onnx_ir as ir

from onnxpress.compression.statistics import Accumulator, Statistics
from onnxpress.compression.workbench import Workbench
from onnxpress.graph.edit import ATTENTION, Builder, kind, opset, replace, sort_and_prune
from onnxpress.graph.shapes import Shapes
from onnxpress.rewrites.attention_node import KEY_STEPS, QUERY_ZERO, VALUE_STEPS, Attention, IntegerScales, attention_at
from onnxpress.runtime.tensors import Array, Tensors

# With fewer tokens or narrower heads, quantizing the scores takes longer than the integer matmuls save.
FEWEST_TOKENS, _NARROWEST_HEAD = 160, 64
_STEPS = (QUERY_ZERO - 1, KEY_STEPS, VALUE_STEPS)  # quantization levels on each side of a channel's centre
_BLOCKED_QUANTIZE_OPSET = 21
_NARROWEST = 1e-6  # the smallest range of a channel, so that a constant one still has a nonzero scale

Scales = Mapping[int, IntegerScales]  # keyed by the layer's index among the graph's attention nodes


def attentions(graph: ir.Model) -> list[ir.Node]:
    return [node for node in graph.graph if kind(node) == ATTENTION]


def calibrate_attention(graph: ir.Model, bench: Workbench, feeds: Iterable[Tensors]) -> Scales:
    """Return int8 scales for the attention layers with inputs long enough to gain. Each feed is one sample."""
    layers = {number: attention_at(node) for number, node in enumerate(attentions(graph))}
    layers = {number: layer for number, layer in layers.items() if _can_quantize(layer)}
    if not layers or opset(graph) < _BLOCKED_QUANTIZE_OPSET:
        return {}
    inputs = [value for layer in layers.values() for value in (layer.query, layer.key, layer.value)]
    widths = [layer.heads * size for layer in layers.values() for size in (layer.size, layer.size, layer.value_size)]
    accumulators = [Accumulator(width, with_covariance=False, own_scales=False) for width in widths]
    for values in bench.watch(graph, [value.name or "" for value in inputs], feeds):
        for accumulator, array in zip(accumulators, values, strict=True):
            accumulator.add(array)
    shapes, seen, found = Shapes(graph), iter([accumulator.result() for accumulator in accumulators]), {}
    for number, layer in layers.items():
        query, key, value = next(seen), next(seen), next(seen)
        if query and key and value and min(query.length, key.length) >= FEWEST_TOKENS:
            length = (shapes.of(layer.query) or (0, 0))[1]
            found[number] = _scales(layer.heads, query, key, value, length if isinstance(length, int) else 0)
    return found


def marked_as_integer(graph: ir.Model, scales: Scales, numbers: Sequence[int]) -> ir.Model:
    """Return a copy of `graph` whose attention layers `numbers` carry their scales, so that they lower to int8."""
    result = graph.clone()
    build, nodes = Builder(result), attentions(result)
    for number in numbers:
        marked = dataclasses.replace(attention_at(nodes[number]), scales=scales[number]).add_to(build)
        marked.dtype = ir.DataType.FLOAT
        replace(nodes[number].outputs[0], marked)
    sort_and_prune(result)
    return result


def _can_quantize(layer: Attention) -> bool:
    sees_all_keys = layer.bias is None and not layer.causal and (layer.real is None or layer.packed_queries)
    is_wide = min(layer.size, layer.value_size) >= _NARROWEST_HEAD
    return sees_all_keys and is_wide and layer.group == 1 and layer.sharing is None


def _scales(heads: int, query: Statistics, key: Statistics, value: Statistics, length: int) -> IntegerScales:
    # Adding one vector to all keys changes no softmax, so they are centred for free. Queries cannot be.
    centres = (np.zeros_like(query.mean), key.mean, value.mean)
    query_least, key_least, value_steps = (
        _reach(seen, centre).reshape(heads, -1) / steps
        for seen, centre, steps in zip((query, key, value), centres, _STEPS, strict=True)
    )
    # A head's scores have one scale, so query_step * key_step must be the same in every channel. A score's error is
    # query_step² * var(key) + key_step² * mean(query²), which sets their ratio wherever the ranges leave a choice.
    product = (query_least * key_least).max(1, keepdims=True)
    ratio = np.sqrt((query.variance + query.mean**2 + _NARROWEST**2) / (key.variance + _NARROWEST**2))
    query_steps = np.clip(np.sqrt(product * ratio.reshape(heads, -1)), query_least, product / key_least)
    steps = (query_steps, product / query_steps, value_steps)
    return IntegerScales(tuple(item.astype(np.float32).ravel() for item in steps), centres, length)


def _reach(seen: Statistics, centres: Array) -> Array:
    reach: Array = np.maximum(np.maximum(seen.high - centres, centres - seen.low), _NARROWEST)
    return reach
