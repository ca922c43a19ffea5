"""The names of a decoder's files, inputs and outputs, as Transformers.js and Optimum expect them."""

from __future__ import annotations

from pathlib import Path

PAST, PRESENT = "past_key_values.", "present."
LOGITS_TO_KEEP = "num_logits_to_keep"  # how many of the last positions get logits; 0 means all
USE_CACHE = "use_cache_branch"  # whether the encoder's keys and values are in the cache yet
PAST_LENGTH, TOTAL_LENGTH = "past_sequence_length", "total_sequence_length"

# While an encoder and its decoder are one graph, the decoder's own ids go by this name.
DECODER_IDS = "decoder_input_ids"
ENCODER_OUTPUT, ENCODER_STATES, ENCODER_MASK = "last_hidden_state", "encoder_hidden_states", "encoder_attention_mask"
DECODER_FILE, ENCODER_FILE = "decoder_model_merged", "encoder_model"


def encoder_beside(path: Path) -> Path | None:
    """Return the encoder's file if `path` is the decoder of an encoder-decoder model, and otherwise None."""
    return path.with_name(path.name.replace(DECODER_FILE, ENCODER_FILE)) if path.name.startswith(DECODER_FILE) else None
