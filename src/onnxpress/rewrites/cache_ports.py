"""The inputs and outputs that a cache adds to a decoder."""

from __future__ import annotations

from collections import Counter

import onnx_ir as ir

from onnxpress.graph.decoder_ports import find_input
from onnxpress.graph.edit import Builder
from onnxpress.graph.parts import ENCODER_LENGTH
from onnxpress.rewrites.attention_node import Attention, Cache
from onnxpress.runtime.generation import ports as names

_PARTS = ("key", "value")


class CachePorts:
    def __init__(self, build: Builder, ids: ir.Value) -> None:
        assert ids.shape is not None
        self._build, self._batch, self._has_encoder = build, ids.shape[0], ids.name == names.DECODER_IDS
        self._layers: Counter[bool] = Counter()
        self.own_pasts: list[ir.Value] = []  # those that grow with each token

    @property
    def count(self) -> int:
        return self._layers.total()

    def attend(self, attention: Attention, crosses: bool) -> ir.Value:
        """`attention` over its own keys and earlier calls'. If it `crosses`, the keys are the encoder's."""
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
