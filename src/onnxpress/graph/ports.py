"""A model's inputs and outputs: their names, their valid values, and a decoder's key/value cache."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir

from onnxpress.graph.edit import RESHAPES, attribute, kind, stored_tensor
from onnxpress.runtime.generation.ports import LOGITS_TO_KEEP, PAST, PRESENT
from onnxpress.runtime.padding import is_mask

TEXT_INPUTS = ("input_ids", "attention_mask", "token_type_ids", "position_ids")
BATCH, LENGTH = "batch_size", "sequence_length"
LONGEST_KEY = "onnxpress.longest"  # metadata key, set during a build, for the most tokens that the model accepts
_Names = list[int | str]


@dataclass(frozen=True)
class InputSpec:
    name: str
    dtype: np.dtype[np.generic]
    shape: tuple[int | str, ...]  # an unnamed length is ""
    limit: int | None = None  # the row count of the embedding table that the input indexes
    # A graph does not show the fields below. They are found by probing a PyTorch module.
    padding: float | None = None  # the input's value at padded positions
    points_into: int | str | None = None  # the size or name of the axis that the input's values index
    bounds: tuple[float, float] | None = None  # the example's minimum and maximum, if no other range is known
    lengths: Mapping[str, range] | None = None  # the sizes that the model accepts on each dynamic axis but the batch
    last: int | None = None  # the token id that must end each row, and appear nowhere else in it


def input_specs(model: ir.Model) -> list[InputSpec]:
    """Describe the inputs that a caller must feed, which are those without a default."""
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


def output_names(model: ir.Model) -> tuple[str, ...]:
    return tuple(value.name or "" for value in model.graph.outputs)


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
    """Rename the inputs' dynamic axes, so that two have the same name only if their lengths must be equal."""
    shapes = {value: [_length(dim) for dim in value.shape] for value in model.graph.inputs if value.shape is not None}
    texts = {value: shape for value, shape in shapes.items() if value.name in TEXT_INPUTS and len(shape) == 2}
    # With a cache of past keys, the mask is longer than the ids.
    has_past = any("past" in (value.name or "") for value in shapes)
    has_ids = any(value.name == "input_ids" for value in texts)
    for value, shape in shapes.items():
        names = _own_names(value.name or "", shape)
        if value in texts:
            names = [BATCH, names[1] if has_past else LENGTH]
        elif texts:
            # Without ids, another input holds the tokens: as embeddings, or as audio.
            follows_text = not has_past and (not has_ids or _is_square_mask(value.name or "", shape))
            names = _beside_text(value.name or "", names, list(texts.values()), follows_text)
        value.shape = ir.Shape([dim if isinstance(dim, int) else name for dim, name in zip(shape, names, strict=True)])


def _own_names(port: str, shape: _Names) -> _Names:
    """Give each unnamed or repeated axis its own name. Only a square mask's repeated name means equal lengths."""
    counts = Counter(shape[:-1] if _is_square_mask(port, shape) else shape)
    return [f"{port}_{axis}" if not dim or counts[dim] > 1 else dim for axis, dim in enumerate(shape)]


def _is_square_mask(port: str, shape: _Names) -> bool:
    return is_mask(port) and len(shape) > 2


def _beside_text(port: str, names: _Names, texts: list[_Names], follows_text: bool) -> _Names:
    """Name the axes of a non-text input, given that the text inputs' axes are BATCH and LENGTH.

    Hand-made exports often reuse one name for lengths that may differ, such as the numbers of images and of captions.
    Those get separate names.
    """
    batches, lengths = ({shape[axis] for shape in texts} for axis in (0, 1))
    results: _Names = []
    for axis, name in enumerate(names):
        if axis == 0 and name in batches and "pixel" not in port:
            results.append(BATCH)
        elif name in lengths and follows_text and "decoder" not in port:
            results.append(LENGTH)
        elif name == BATCH or (name == LENGTH and (name not in lengths or "decoder" in port)):
            results.append(f"other_{name}")
        else:
            results.append(name)
    return results


def find_input(model: ir.Model, name: str) -> ir.Value | None:
    return next((value for value in model.graph.inputs if value.name == name), None)


def has_cache(model: ir.Model) -> bool:
    return any((value.name or "").startswith(PAST) for value in model.graph.inputs)


def cache_pairs(model: ir.Model) -> list[tuple[ir.Value, ir.Value]]:
    """Pair each key/value cache input with the output that feeds it in the next call."""
    presents = {(value.name or "").removeprefix(PRESENT): value for value in model.graph.outputs}
    pasts = [value for value in model.graph.inputs if (value.name or "").startswith(PAST)]
    return [(past, presents[(past.name or "").removeprefix(PAST)]) for past in pasts]


def keep_all_logits_by_default(model: ir.Model) -> None:
    """Give the input that limits the logits a default of "all", since Optimum feeds only inputs that it knows."""
    if (asked := find_input(model, LOGITS_TO_KEEP)) is not None:
        asked.const_value = ir.Tensor(np.array(0, np.int64))
        model.graph.register_initializer(asked)
