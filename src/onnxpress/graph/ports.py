"""A model's inputs: what they are called, and which values are valid."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxpress.graph.edit import attribute, kind, stored_tensor
from onnxpress.graph.operators import RESHAPES

TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
BATCH, LENGTH = "batch_size", "sequence_length"


@dataclass(frozen=True)
class InputSpec:
    name: str
    dtype: np.dtype[np.generic]
    shape: tuple[int | str, ...]  # an unnamed length is ""
    limit: int | None = None  # it indexes a table with this many rows


def input_specs(model: ir.Model) -> list[InputSpec]:
    """The inputs that a caller must give."""
    return [
        InputSpec(
            value.name or "",
            (value.dtype or ir.DataType.FLOAT).numpy(),
            tuple(_length(dim) for dim in value.shape or ()),
            min(_table_sizes(value), default=None),
        )
        for value in model.graph.inputs
        if value.const_value is None
    ]


def _length(dim: int | ir.SymbolicDim) -> int | str:
    return (dim if dim >= 0 else "") if isinstance(dim, int) else dim.value or ""


def _table_sizes(value: ir.Value) -> list[int]:
    sizes = []
    for node, index in value.uses():
        if kind(node) == "Gather" and index == 1:
            table = stored_tensor(node.inputs[0])
            sizes += [table.shape.numpy()[attribute(node, "axis", 0)]] if table is not None else []
        elif kind(node) in (*RESHAPES, "Cast", "Identity", "GatherND") and index == 0:
            sizes += _table_sizes(node.outputs[0])
    return sizes


def name_lengths(model: ir.Model) -> None:
    """Give the inputs' lengths names that can be trusted: equal where they must be equal, and nowhere else."""
    inputs = [value for value in model.graph.inputs if value.shape is not None]
    # With a cache of past keys, the mask is longer than the ids.
    has_cache = any("past" in (value.name or "") for value in inputs)
    for value in inputs:
        shape = [_length(dim) for dim in value.shape or ()]
        repeated = {dim for dim, count in Counter(shape).items() if count > 1}
        names = [f"{value.name}_{axis}" if not dim or dim in repeated else dim for axis, dim in enumerate(shape)]
        if value.name in TEXT_INPUTS and len(shape) == 2:
            names = [BATCH, names[1] if has_cache else LENGTH]
        value.shape = ir.Shape([dim if isinstance(dim, int) else name for dim, name in zip(shape, names, strict=True)])
