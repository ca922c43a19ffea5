"""Run a decoder, and its encoder if it has one, passing the key/value cache from each step to the next."""

from __future__ import annotations

import collections.abc
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple, Protocol, runtime_checkable

import numpy as np

from onnxpress.runtime.generation import ports as names
from onnxpress.runtime.tensors import Array, Engine, OpenFile, Runner, Tensors, TensorType

# A position's logits are as long as the vocabulary, so only a text's last few are compared.
COMPARED_POSITIONS = 6


class Chosen(NamedTuple):
    """The tokens chosen for the next decoding step."""

    tokens: Array  # [batch]
    rows: Array | None = None  # [batch]: the row of the last step that each continues, if the rows have changed


# Yields the next token's logits as [batch, vocabulary], and is sent what was chosen from them.
Steps = collections.abc.Generator[Array, Chosen, None]


@runtime_checkable
class Generator(Protocol):
    def __call__(self, feed: Tensors) -> Tensors:
        """Return the `compared_logits` of the tokens in `feed`, by teacher forcing."""
        ...

    def steps(self, feed: Tensors) -> Steps:
        """Start generating from the left-padded prompts in `feed`."""
        ...


def compared_logits(logits: Array, feed: Tensors) -> Tensors:
    """Return the last positions' logits, centred since softmax ignores their mean, and zero at padded positions."""
    last = logits[:, -COMPARED_POSITIONS:]
    centred = last - last.mean(-1, keepdims=True)
    if names.DECODER_IDS not in feed:
        centred[feed["attention_mask"][:, -last.shape[1] :] == 0] = 0
    return {"last_logits": centred}


def open_decoder(path: Path, open_file: OpenFile) -> Decoder:
    encoder = names.encoder_beside(path)
    return Decoder(open_file(path), open_file(encoder) if encoder else None)


class Decoder:
    def __init__(self, run: Engine, encode: Runner | None) -> None:
        self._run, self._encode = run, encode
        self._ids = "input_ids" if encode is None else names.DECODER_IDS

    def __call__(self, feed: Tensors) -> Tensors:
        """Return the last few positions' logits. The later half come from single steps, which exercises the cache."""
        ids, has_cache = feed[self._ids], any(name.startswith(names.PAST) for name in self._run.inputs)
        stepped = min(COMPARED_POSITIONS // 2, ids.shape[1] - 1) if has_cache else 0
        start, state, logits = ids.shape[1] - stepped, self._first_state(feed), []
        for stop in range(start, ids.shape[1] + 1):
            if self._encode is None:
                state["attention_mask"] = feed["attention_mask"][:, :stop]
            new, kept = (
                (ids[:, :start], COMPARED_POSITIONS - stepped) if stop == start else (ids[:, stop - 1 : stop], 1)
            )
            logits.append(self._advance(state, new, kept))
        return compared_logits(np.concatenate(logits, axis=1), feed)

    def steps(self, feed: Tensors) -> Steps:
        state, new = self._first_state(feed), feed[self._ids]
        prompts = np.arange(len(new))  # the prompt that each row belongs to
        while True:
            tokens, rows = yield self._advance(state, new, kept=1)[:, -1]
            new = tokens[:, None]
            if rows is not None:
                # A prompt's beams have the same encoder arrays, so reordering beams within a prompt need not copy them.
                swaps = np.array_equal(prompts[rows], prompts)
                moved = [name for name in state if _has_rows(name) and not (swaps and "encoder" in name)]
                state, prompts = state | {name: state[name][rows] for name in moved}, prompts[rows]
            if self._encode is None:
                state["attention_mask"] = np.pad(state["attention_mask"], ((0, 0), (0, 1)), constant_values=1)

    def _first_state(self, feed: Tensors) -> dict[str, Array]:
        state = with_empty_cache(feed, self._run.inputs)
        if self._encode is not None:
            state[names.ENCODER_STATES] = self._encode(feed)[names.ENCODER_OUTPUT]
            if "attention_mask" in feed:
                state[names.ENCODER_MASK] = feed["attention_mask"]
        return state

    def _advance(self, state: dict[str, Array], new_ids: Array, kept: int) -> Array:
        """Run the decoder on `new_ids`, update the cache in `state`, and return the last `kept` positions' logits."""
        outputs = self._run({**state, "input_ids": new_ids, names.LOGITS_TO_KEEP: np.array(kept)})
        for name, present in outputs.items():
            # Only the first call computes the cross-attention keys and values.
            if name.startswith(names.PRESENT) and not (".encoder." in name and state[names.USE_CACHE][0]):
                state[names.PAST + name.removeprefix(names.PRESENT)] = present
        state[names.USE_CACHE] = np.array([True])
        return outputs["logits"][:, -kept:]


def _has_rows(name: str) -> bool:
    return name.startswith(names.PAST) or name in ("attention_mask", names.ENCODER_STATES, names.ENCODER_MASK)


def with_empty_cache(feed: Tensors, inputs: Mapping[str, TensorType]) -> dict[str, Array]:
    """Return `feed` with the empty cache inputs that a decoder's first call needs."""
    batch = len(feed.get(names.DECODER_IDS, feed.get("input_ids", ())))
    caches = {
        name: np.zeros([batch, *(dim if isinstance(dim, int) else 0 for dim in spec.shape[1:])], spec.dtype)
        for name, spec in inputs.items()
        if name.startswith(names.PAST)
    }
    return {**feed, **caches, names.USE_CACHE: np.array([False]), names.LOGITS_TO_KEEP: np.array(0)}
