"""Cross-layer equalization (Nagel et al., arXiv 1906.04721): scale up a convolution's small output channels.

One range serves a whole activation, so small channels would get few quantization levels. For positive s,
relu(conv(x, W * s)) == relu(conv(x, W)) * s, and the next convolutions divide by s again. Values that skip connections
join form one stream, and get the same factors.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx_ir as ir

from onnxpress.compression.ranges import Extremes
from onnxpress.graph.edit import Builder, insert_after, kind, operand, operands, sort_and_prune
from onnxpress.graph.layers import Convolution
from onnxpress.graph.shapes import Shapes
from onnxpress.quantization.qdq_region import ceiling_of, is_global_pool
from onnxpress.runtime.tensors import Array

# A channel is scaled this share of the way to the largest, in dB. The rest is headroom for other images, and limits the
# harm to the next layer's weights. A depthwise kernel has a scale for each input channel, so it suffers less.
_SHARE, _DEPTHWISE_SHARE = 0.7, 0.9
_DOUBT = 6.0  # a channel's safety margin, in multiples of the RMS difference between two halves of the samples
_QUIETEST = 1e-3  # relative to the largest channel; this limits the gain of a channel that was never active
_PER_CHANNEL = ("LeakyRelu", "MaxPool", "AveragePool")


@dataclass
class _Stream:
    values: list[ir.Value] = field(default_factory=list)
    makers: list[Convolution] = field(default_factory=list)
    readers: list[Convolution] = field(default_factory=list)
    pools: list[ir.Node] = field(default_factory=list)  # global pools, after which a Mul undoes the factors cheaply


def equalize_channels(
    graph: ir.Model, convolutions: Collection[Convolution], extremes: Mapping[str, Extremes]
) -> dict[str, Extremes]:
    """Rescale the channels of `graph` in place without changing its outputs. Return the activations' new extremes."""
    shapes, build, result = Shapes(graph), Builder(graph), dict(extremes)
    by_node = {convolution.node: convolution for convolution in convolutions}
    streams: list[_Stream] = []
    for convolution in convolutions:
        is_new = all(convolution not in stream.makers for stream in streams)
        if is_new and (stream := _stream(convolution.output, by_node, shapes)):
            streams.append(stream)
    for stream in streams:
        names = [name for value in stream.values if (name := value.name or "") in extremes]
        gains = _gains([extremes[name] for name in names], stream)
        result |= {name: Extremes(extremes[name].low * gains, extremes[name].high * gains) for name in names}
        _amplify(build, stream, gains)
    sort_and_prune(graph)
    return result


def _stream(start: ir.Value, convolutions: Mapping[ir.Node, Convolution], shapes: Shapes) -> _Stream | None:
    """Collect the values that must be scaled with `start`. Return None if some consumer cannot undo the scaling."""
    stream = _Stream([start])
    for value in stream.values:
        maker = value.producer()
        if maker is None or value.is_graph_output():
            return None
        if maker in convolutions:
            stream.makers.append(convolutions[maker])
        elif not (tied := _scales_with(maker)):
            return None
        else:
            stream.values += [source for source in dict.fromkeys(tied) if source not in stream.values]
        for reader in value.consumers():
            if reader in convolutions:
                stream.readers.append(convolutions[reader])
            elif reader.graph is not start.graph:
                return None
            elif is_global_pool(reader, shapes):
                stream.pools.append(reader)
            elif value in _scales_with(reader):
                stream.values += [] if reader.outputs[0] in stream.values else reader.outputs[:1]
            elif kind(reader) != "Shape":
                return None
    widths = {(maker.channels, len(maker.kernel.dims)) for maker in stream.makers}
    return stream if len(widths) == 1 else None  # else an Add broadcasts across channels


def _scales_with(node: ir.Node) -> list[ir.Value]:
    """Return the inputs for which scaling a channel scales the node's output in the same way."""
    if kind(node) == "Add":
        return operands(node)
    return [operand(node, 0)] if kind(node) in _PER_CHANNEL or ceiling_of(node) is not None else []


def _gains(extremes: list[Extremes], stream: _Stream) -> Array:
    """Return each channel's factor: at least 1, and never so large that the channel becomes the largest of a value."""
    loudness = np.full(stream.makers[0].channels, _QUIETEST, np.float32)
    for halves in (np.maximum(item.high, -item.low) for item in extremes):
        # Allow for a channel growing on other inputs, by as much as the two halves of the samples differed.
        reach = halves.max(0) + _DOUBT * np.sqrt(np.square(halves[0] - halves[1]).mean())
        loudness = np.maximum(loudness, reach / reach.max() if reach.any() else 0)
    depthwise = stream.readers and all(reader.is_depthwise for reader in stream.readers)
    gains: Array = (loudness / loudness.max()) ** -(_DEPTHWISE_SHARE if depthwise else _SHARE)
    return gains


def _amplify(build: Builder, stream: _Stream, gains: Array) -> None:
    for maker in stream.makers:
        maker.scale_outputs(build, gains)
    for reader in stream.readers:
        reader.scale_inputs(1 / gains)
    name, rank = stream.makers[0].name, len(stream.makers[0].kernel.dims)
    column = gains.reshape(-1, *[1] * (rank - 2))
    for pool in stream.pools:
        _follow_with(build, pool, "Mul", build.weight(f"{name}.inverse_gains", 1 / column))
    for node in (value.producer() for value in stream.values):
        if node is not None and (ceiling := ceiling_of(node) or math.inf) < math.inf:
            node.op_type = "Relu"
            node.resize_inputs(1)
            _follow_with(build, node, "Min", build.weight(f"{name}.ceilings", np.float32(ceiling) * column))


def _follow_with(build: Builder, node: ir.Node, operator: str, numbers: ir.Value) -> None:
    """Apply `operator` to the node's output. The result takes over the old name, by which statistics are kept."""
    old, new = node.outputs[0], build.op(operator, None, numbers)
    new.dtype = ir.DataType.FLOAT
    if not old.is_graph_output():
        old.name, new.name = new.name, old.name
    insert_after(old, new)
