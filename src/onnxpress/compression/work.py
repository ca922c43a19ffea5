"""How much of a model's work is in its convolutions. It is counted on a real input, since lengths may be free."""

from __future__ import annotations

from collections.abc import Collection

import onnx_ir as ir

from onnxpress.compression.workbench import Workbench
from onnxpress.graph.edit import operand
from onnxpress.quantization.sites import VIEWS, Site, find_weights
from onnxpress.runtime.tensors import Tensors

_NO_WORK = ("Gather", "EmbedLayerNormalization", *VIEWS)


def share_of_work(graph: ir.Model, nodes: Collection[ir.Node], bench: Workbench, feed: Tensors) -> float:
    """The share that `nodes` have of all the multiply-adds with a weight."""
    sites = [
        (site, weight.tensor.size)
        for weight in find_weights(graph)
        for site in weight.sites
        if site.node.graph is graph.graph and site.node.op_type not in _NO_WORK and site.dtype == ir.DataType.FLOAT
    ]
    places = [_positions(site) for site, _ in sites]
    arrays = next(bench.watch(graph, [value.name or "" for value, _ in places], [feed]))
    total = theirs = 0
    for (site, size), (_, axis), array in zip(sites, places, arrays, strict=True):
        work = size * array.size // max(array.shape[axis], 1) if array.ndim > 1 else size
        total, theirs = total + work, theirs + work * (site.node in nodes)
    return theirs / max(total, 1)


def _positions(site: Site) -> tuple[ir.Value, int]:
    """A value at each of whose positions the whole weight is used once, and the axis of its channels."""
    if site.node.op_type in ("Conv", "FusedConv"):
        return site.node.outputs[0], 1
    if site.node.op_type == "ConvTranspose":
        return operand(site.node, 0), 1
    return (operand(site.node, 0), -1) if site.index else (site.node.outputs[0], -2)
