"""Find the inputs and outputs of a decoder with a key/value cache."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

from onnxpress.runtime.generation.ports import LOGITS_TO_KEEP, PAST, PRESENT


def find_input(model: ir.Model, name: str) -> ir.Value | None:
    return next((value for value in model.graph.inputs if value.name == name), None)


def has_cache(model: ir.Model) -> bool:
    return any((value.name or "").startswith(PAST) for value in model.graph.inputs)


def cache_pairs(model: ir.Model) -> list[tuple[ir.Value, ir.Value]]:
    """Each input of the cache, with the output that fills it for the next call."""
    presents = {(value.name or "").removeprefix(PRESENT): value for value in model.graph.outputs}
    pasts = [value for value in model.graph.inputs if (value.name or "").startswith(PAST)]
    return [(past, presents[(past.name or "").removeprefix(PAST)]) for past in pasts]


def keep_all_logits_by_default(model: ir.Model) -> None:
    """Optimum feeds no input that it does not know, so this one gets a value of its own."""
    if (asked := find_input(model, LOGITS_TO_KEEP)) is not None:
        asked.const_value = ir.Tensor(np.array(0, np.int64))
        model.graph.register_initializer(asked)
