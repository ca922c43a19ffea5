"""Greedy decoding: always the likeliest token that the model's generation_config.json allows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxpress.runtime.generation.decoder import Steps
from onnxpress.runtime.tensors import Array


@dataclass(frozen=True)
class Rules:
    start: int | None  # the token from which an encoder's decoder sets out
    ends: tuple[int, ...]
    opening: tuple[tuple[int, ...], ...]  # for each of the first steps, the only tokens allowed
    suppressed: tuple[int, ...]
    suppressed_first: tuple[int, ...]  # at the step after the opening

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Rules:
        forced = {place: token for place, token in config.get("forced_decoder_ids") or () if token is not None}
        opening = [_ids(config.get("forced_bos_token_id"))]
        # A speech model first names the language that it hears, and is then told its task and to give no timestamps.
        if (languages := config.get("lang_to_id")) and config.get("is_multilingual", True):
            language, tasks = config.get("language"), config.get("task_to_id") or {}
            named = languages.get(language, languages.get(f"<|{language}|>", forced.get(1)))
            opening.append(_ids(named) or tuple(languages.values()))
            opening.append(_ids(tasks.get(config.get("task"), forced.get(2, tasks.get("transcribe")))))
        opening.append(_ids(config.get("no_timestamps_token_id")))
        bad_words = (word[0] for word in config.get("bad_words_ids") or () if len(word) == 1)
        starts = _ids(config.get("decoder_start_token_id")) or _ids(config.get("bos_token_id"))
        return cls(
            starts[0] if starts else None,
            _ids(config.get("eos_token_id")),
            tuple(filter(None, opening)),
            (*_ids(config.get("suppress_tokens")), *bad_words),
            _ids(config.get("begin_suppress_tokens")),
        )

    def choose(self, logits: Array, step: int) -> Array:
        if step < len(self.opening):
            allowed = np.array(self.opening[step])
            chosen: Array = allowed[logits[:, allowed].argmax(1)]
            return chosen
        banned = [*self.suppressed, *(self.suppressed_first if step == len(self.opening) else ())]
        if banned:
            logits = logits.copy()
            logits[:, [token for token in banned if token < logits.shape[1]]] = -np.inf
        best: Array = logits.argmax(1)
        return best


def greedy(steps: Steps, rules: Rules, most: int) -> Iterator[list[list[int]]]:
    """Each row's tokens so far, after each of at most `most` steps. The token that ends a row is left out."""
    logits = next(steps)
    rows: list[list[int]] = [[] for _ in logits]
    going = np.ones(len(rows), bool)
    for step in range(most):
        tokens = rules.choose(logits, step)
        going &= ~np.isin(tokens, rules.ends)
        for row in np.flatnonzero(going):
            rows[row].append(int(tokens[row]))
        yield rows
        if not going.any() or step == most - 1:
            return
        logits = steps.send(tokens)


def _ids(stated: int | list[int] | None) -> tuple[int, ...]:
    return () if stated is None else (stated,) if isinstance(stated, int) else tuple(map(int, stated))
