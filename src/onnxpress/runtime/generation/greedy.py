"""Greedy decoding: always the likeliest token that the model's generation_config.json allows."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxpress.runtime.generation.decoder import Steps
from onnxpress.runtime.tensors import Array

Ids = tuple[int, ...]


@dataclass(frozen=True)
class Rules:
    """Each does what Transformers' logits processor for that setting does."""

    start: int | None  # the token from which an encoder's decoder sets out
    ends: Ids
    opening: tuple[Ids, ...]  # for each of the first steps, the only tokens allowed
    closing: Ids  # the same, for the last step that there is room for
    suppressed: Ids
    suppressed_first: Ids  # at the step after the opening
    bad_words: tuple[Ids, ...]
    repetition_penalty: float
    no_repeat_ngram_size: int
    min_length: int
    min_new_tokens: int

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Rules:
        starts = _ids(config.get("decoder_start_token_id")) or _ids(config.get("bos_token_id"))
        ends = _ids(config.get("eos_token_id"))
        words = [word for word in map(_ids, config.get("bad_words_ids") or ()) if len(word) > 1 or word[0] not in ends]
        return cls(
            starts[0] if starts else None,
            ends,
            tuple(filter(None, (_ids(config.get("forced_bos_token_id")), *_speech_opening(config)))),
            _ids(config.get("forced_eos_token_id")),
            _ids(config.get("suppress_tokens")),
            _ids(config.get("begin_suppress_tokens")),
            tuple(words),
            config.get("repetition_penalty") or 1.0,
            config.get("no_repeat_ngram_size") or 0,
            0 if config.get("min_new_tokens") else config.get("min_length") or 0,
            config.get("min_new_tokens") or 0,
        )

    def choose(self, logits: Array, seen: Sequence[int], step: int, is_last: bool) -> int:
        """The next token of one row. `seen` are its prompt's tokens and those chosen so far."""
        if allowed := self.opening[step] if step < len(self.opening) else self.closing * is_last:
            return allowed[logits[list(allowed)].argmax()]
        banned = [token for token in self._banned(seen, step) if token < len(logits)]
        if banned or self.repetition_penalty != 1:
            logits, repeated = logits.copy(), logits[list(seen)]
            logits[list(seen)] = np.where(
                repeated < 0, repeated * self.repetition_penalty, repeated / self.repetition_penalty
            )
            logits[banned] = -np.inf
        return int(logits.argmax())

    def _banned(self, seen: Sequence[int], step: int) -> Iterator[int]:
        yield from self.suppressed
        yield from self.suppressed_first if step == len(self.opening) else ()
        yield from self.ends if len(seen) < self.min_length or step < self.min_new_tokens else ()
        size = self.no_repeat_ngram_size
        ngrams = [tuple(seen[start : start + size]) for start in range(len(seen) - size + 1)] if size else []
        for word in (*self.bad_words, *ngrams):
            if word[:-1] == tuple(seen[len(seen) - len(word) + 1 :]):
                yield word[-1]


def greedy(steps: Steps, rules: Rules, prompts: Sequence[Sequence[int]], most: int) -> Iterator[list[list[int]]]:
    """Each row's tokens so far, after each of at most `most` steps. The token that ends a row is left out."""
    logits = next(steps)
    rows: list[list[int]] = [[] for _ in logits]
    going, tokens = np.ones(len(rows), bool), np.zeros(len(rows), np.int64)
    for step in range(most):
        for row in np.flatnonzero(going).tolist():
            tokens[row] = token = rules.choose(logits[row], [*prompts[row], *rows[row]], step, step == most - 1)
            going[row] = token not in rules.ends
            rows[row] += [token] * bool(going[row])
        yield rows
        if not going.any() or step == most - 1:
            return
        logits = steps.send(tokens.copy())


def _speech_opening(config: Mapping[str, Any]) -> list[Ids]:
    """Whisper first names the language that it hears, and is then told its task and to give no timestamps."""
    languages, language, task = config.get("lang_to_id") or {}, config.get("language"), config.get("task")
    forced = [token for _, token in config.get("forced_decoder_ids") or ()]
    if languages and config.get("is_multilingual", True) and (language or task or not forced):
        tasks = config.get("task_to_id") or {}
        forced = [languages.get(language, languages.get(f"<|{language}|>")), tasks.get(task or "transcribe")]
    opening = [_ids(token) or tuple(languages.values() if place == 0 else ()) for place, token in enumerate(forced)]
    last = _ids(config.get("no_timestamps_token_id"))
    return opening if last in opening[-1:] else [*opening, last]


def _ids(stated: int | list[int] | None) -> Ids:
    return () if stated is None else (stated,) if isinstance(stated, int) else tuple(map(int, stated))
