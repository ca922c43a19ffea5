"""Give a decoder a key/value cache.

The exported decoder is a function of all its tokens. The newest tokens' logits are a slice of its output, and
f(x)[new] == f(x[new]) wherever f treats positions independently. Only attention reads earlier tokens, and the cache
holds their keys and values. Values that depend on positions alone, such as a bias or a rotary angle, are sliced too.
"""

from __future__ import annotations

import dataclasses
from collections import Counter

import numpy as np
import onnx_ir as ir

from onnxpress.errors import OnnxpressError
from onnxpress.graph.edit import ATTENTION, Builder, attribute, kind, operand, operands, replace, sort_and_prune
from onnxpress.graph.parts import ENCODER_LENGTH
from onnxpress.graph.ports import find_input
from onnxpress.graph.shapes import Shapes
from onnxpress.rewrites.attention_node import BIAS, KEY, QUERY, VALUE, Attention, Cache, attention_at
from onnxpress.rewrites.axes import Sources, can_resize, resize, sources_of
from onnxpress.rewrites.cleanup import clean
from onnxpress.rewrites.rewrite import Context, Outcome, Rewrite
from onnxpress.runtime.generation import ports as names

_PARTS = ("key", "value")


def add_cache(model: ir.Model, context: Context) -> Outcome:
    if not context.generates:
        return Outcome(0)
    decoder = _Decoder(model)
    decoder.compute_newest_only()
    decoder.take_newest_ids_only()
    decoder.project_encoder_states_once()
    for node in model.graph:
        for value in node.outputs:
            value.shape = value.shape if value.is_graph_output() else None
    sort_and_prune(model)
    clean(model, context)
    return Outcome(decoder.ports.count)


class _Decoder:
    def __init__(self, model: ir.Model) -> None:
        ids = find_input(model, names.DECODER_IDS) or find_input(model, "input_ids")
        assert ids is not None
        self._model, self._shapes, self._nodes, self._ids = model, Shapes(model), list(model.graph), ids
        self._logits = next(value for value in model.graph.outputs if value.name == "logits")
        self._from_tokens = {ids}
        for node in self._nodes:
            if kind(node) != "Shape" and not self._from_tokens.isdisjoint(operands(node)):
                self._from_tokens.update(node.outputs)

        self._build = build = Builder(model)
        self.ports = CachePorts(build, ids)
        # Placeholders, until the cache gives the number of earlier tokens and the input holds only new tokens.
        self._earlier, self._new_ids = build.op("Identity", 0), build.op("Identity", ids)
        self._count = build.size(self._new_ids, 1)
        self._positions = build.op("Add", build.op("Range", 0, self._count, 1), self._earlier)
        self._newest = {(ids, 1): self._new_ids}  # keyed by (value, axis that is sliced to the newest positions)

    def compute_newest_only(self) -> None:
        """Compute the logits from copies of the nodes that see only new tokens. Originals stay only where needed."""
        wanted = self._wanted()
        for node in self._nodes:
            for axis, sources in wanted.get(node, {}).items():
                cut = {index: self._cut(operand(node, index), place) for index, place in sources.items()}
                results = [self._attend(node, cut)] if kind(node) == ATTENTION else self._copy(node, cut, axis)
                self._newest |= {(old, axis): new for old, new in zip(node.outputs, results, strict=True)}
        if not self.ports.own_pasts:
            raise OnnxpressError("no attention was recognised in it")
        build, asked = self._build, self.ports.input(names.LOGITS_TO_KEEP, ir.DataType.INT64, [])
        skipped = build.op("Max", build.op("Sub", self._count, asked), 0)
        first = build.op("Where", build.op("Equal", asked, 0), 0, skipped)
        replace(
            self._logits,
            build.op("Gather", self._cut(self._logits, 1), build.op("Range", first, self._count, 1), axis=1),
        )
        for value in self._model.graph.outputs:
            if value.name == "logits" and value.shape is not None:
                value.shape = ir.Shape([value.shape[0], "kept_length", value.shape[2]])
        replace(self._earlier, build.size(self.ports.own_pasts[0], 2))
        sort_and_prune(self._model)

    def take_newest_ids_only(self) -> None:
        """Make the ids input hold only new tokens. Nodes that read its shape get the new plus the cached length."""
        build, ids = Builder(self._model), self._ids
        readers = [node for node in ids.consumers() if node is not self._new_ids.producer()]
        earlier = build.op("Unsqueeze", build.size(self.ports.own_pasts[0], 2), [0])
        shape = build.op("Add", build.op("Shape", ids), build.op("Concat", [0], earlier, axis=0))
        for node in readers:
            if kind(node) != "Shape":
                raise OnnxpressError(f"its {node.op_type} reads earlier tokens, and only attention can be cached")
            replace(
                node.outputs[0], build.op("Slice", shape, [attribute(node, "start", 0)], [attribute(node, "end", 2)])
            )
        mask = find_input(self._model, "attention_mask")
        if ids.name == "input_ids" and mask is not None and mask.shape is not None:
            mask.shape = ir.Shape([mask.shape[0], names.TOTAL_LENGTH])

    def project_encoder_states_once(self) -> None:
        """Once the encoder's keys and values are cached, run their projections on one position only."""
        if (states := find_input(self._model, names.ENCODER_STATES)) is None:
            return
        build, readers = Builder(self._model), [use for use in states.uses() if kind(use[0]) != "Shape"]
        stop = build.op("Where", self.ports.is_filled(), [1], build.sizes(states, 1))
        needed = build.op("Slice", states, [0], stop, [1])
        for node, index in readers:
            node.replace_input_with(index, needed)

    def _wanted(self) -> dict[ir.Node, dict[int, Sources]]:
        """Find the nodes that can run on the newest positions alone, with the output axes that hold the positions."""
        axes: dict[ir.Value, set[int]] = {self._logits: {1}}
        wanted: dict[ir.Node, dict[int, Sources]] = {}
        for node in reversed(self._nodes):
            for axis in sorted({axis for value in node.outputs for axis in axes.get(value, ())}):
                sources = self._sources(node, axis)
                if any(value in self._from_tokens and index not in sources for index, value in enumerate(node.inputs)):
                    raise OnnxpressError(f"its {node.op_type} mixes tokens, and only attention can be cached")
                for index, source_axis in sources.items():
                    wanted.setdefault(node, {})[axis] = sources
                    axes.setdefault(operand(node, index), set()).add(source_axis)
        return wanted

    def _sources(self, node: ir.Node, axis: int) -> Sources:
        sources = sources_of(node, axis, self._shapes) or {}
        if sources and kind(node) == ATTENTION and node.inputs[KEY] in self._from_tokens:
            return sources | {KEY: 1, VALUE: 1}
        return sources if kind(node) == "Expand" or can_resize(node, axis, None, self._shapes) else {}

    def _cut(self, value: ir.Value, axis: int) -> ir.Value:
        if (value, axis) not in self._newest:
            self._newest[value, axis] = self._build.op("Gather", value, self._positions, axis=axis)
        return self._newest[value, axis]

    def _copy(self, node: ir.Node, cut: dict[int, ir.Value], axis: int) -> list[ir.Value]:
        build = self._build
        if kind(node) == "Expand":  # its input has the axis already, and a 1 in the target keeps that
            (count,), rank = self._shapes.of(node.inputs[1]) or (0,), self._shapes.rank(node.outputs[0]) or 0
            assert isinstance(count, int)
            elsewhere = np.arange(rank - count, rank) != axis
            return [build.op("Expand", cut[0], build.op("Where", elsewhere, node.inputs[1], 1))]
        if kind(node) == "Reshape":
            resize(build, node, axis, None, self._shapes)  # the new target suits the original's length too
        inputs = [cut.get(index, value) for index, value in enumerate(node.inputs)]
        return list(build.node(kind(node), *inputs, outputs=len(node.outputs), **node.attributes))

    def _attend(self, node: ir.Node, cut: dict[int, ir.Value]) -> ir.Value:
        old = attention_at(node)
        key, value, bias = cut.get(KEY, old.key), cut.get(VALUE, old.value), cut.get(BIAS, old.bias)
        new = dataclasses.replace(old, query=cut[QUERY], key=key, value=value, bias=bias)
        return self.ports.attend(new, crosses=KEY not in cut)


class CachePorts:
    """Adds the inputs and outputs of the key/value cache to a decoder."""

    def __init__(self, build: Builder, ids: ir.Value) -> None:
        assert ids.shape is not None
        self._build, self._batch, self._has_encoder = build, ids.shape[0], ids.name == names.DECODER_IDS
        self._layers: Counter[bool] = Counter()
        self.own_pasts: list[ir.Value] = []  # the self-attention cache inputs, which grow with each token

    @property
    def count(self) -> int:
        return self._layers.total()

    def attend(self, attention: Attention, crosses: bool) -> ir.Value:
        """Add `attention` with cache inputs and outputs. `crosses` marks cross-attention to the encoder's keys."""
        side = "" if not self._has_encoder else "encoder." if crosses else "decoder."
        stem, sizes = f"{self._layers[crosses]}.{side}", (attention.size, attention.value_size)
        self._layers[crosses] += 1
        before, after = (
            (f"past_{ENCODER_LENGTH}", f"new_{ENCODER_LENGTH}") if crosses else (names.PAST_LENGTH, names.TOTAL_LENGTH)
        )
        pasts = [
            self.input(f"{names.PAST}{stem}{part}", ir.DataType.FLOAT, [self._batch, attention.key_heads, before, size])
            for part, size in zip(_PARTS, sizes, strict=True)
        ]
        self.own_pasts += [] if crosses else pasts
        cache = Cache(pasts[0], pasts[1], self.is_filled() if crosses else None)
        result, *presents = attention.add_cached_to(self._build, cache)
        for present, part, size in zip(presents, _PARTS, sizes, strict=True):
            present.name, present.dtype = f"{names.PRESENT}{stem}{part}", ir.DataType.FLOAT
            present.shape = ir.Shape([self._batch, attention.key_heads, after, size])
        self._build.graph.outputs.extend(presents)
        return result

    def is_filled(self) -> ir.Value:
        return find_input(self._build.model, names.USE_CACHE) or self.input(names.USE_CACHE, ir.DataType.BOOL, [1])

    def input(self, name: str, dtype: ir.DataType, shape: list[int | str | ir.SymbolicDim]) -> ir.Value:
        value = ir.Value(name=name, type=ir.TensorType(dtype), shape=ir.Shape(shape))
        self._build.graph.inputs.append(value)
        return value


REWRITE = Rewrite("cache", "key/value caches", add_cache)
