"""What a decoder's inputs and outputs are called. Transformers.js and Optimum go by these names."""

from __future__ import annotations

import numpy as np
import onnx_ir as ir

PAST, PRESENT = "past_key_values.", "present."
LOGITS_TO_KEEP = "num_logits_to_keep"  # of the last positions; 0 is all
USE_CACHE = "use_cache_branch"  # whether the encoder's keys and values are in the cache yet
PAST_LENGTH, TOTAL_LENGTH = "past_sequence_length", "total_sequence_length"

# While an encoder and its decoder are one graph, the decoder's own ids go by this name.
DECODER_IDS = "decoder_input_ids"
ENCODER_OUTPUT, ENCODER_STATES, ENCODER_MASK = "last_hidden_state", "encoder_hidden_states", "encoder_attention_mask"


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
