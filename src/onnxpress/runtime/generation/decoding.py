"""Choose each next token, by the rules of the model's generation_config.json."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from onnxpress.runtime.generation.decoder import Steps
from onnxpress.runtime.generation.sampling import Sampling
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
    sampling: Sampling | None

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
            Sampling.of(config),
        )

    def choose(self, logits: Array, seen: Sequence[int], step: int, is_last: bool, random: np.random.Generator) -> int:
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
        return self.sampling.draw(logits, random) if self.sampling else int(logits.argmax())

    def _banned(self, seen: Sequence[int], step: int) -> Iterator[int]:
        yield from self.suppressed
        yield from self.suppressed_first if step == len(self.opening) else ()
        yield from self.ends if len(seen) < self.min_length or step < self.min_new_tokens else ()
        size = self.no_repeat_ngram_size
        ngrams = [tuple(seen[start : start + size]) for start in range(len(seen) - size + 1)] if size else []
        for word in (*self.bad_words, *ngrams):
            if word[:-1] == tuple(seen[len(seen) - len(word) + 1 :]):
                yield word[-1]


@dataclass
class Written:
    """One row's text so far. The token that ends it is left out."""

    tokens: list[int] = field(default_factory=list)
    has_ended: bool = False


def generate(
    steps: Steps,
    rules: Rules,
    prompts: Sequence[Sequence[int]],
    most: int,
    seed: int | None = None,
    should_stop: Callable[[list[int]], bool] = lambda tokens: False,
) -> Iterator[list[Written]]:
    """The rows after each of at most `most` steps. Each has its own random numbers, so its batch does not matter."""
    logits = next(steps)
    rows, tokens = [Written() for _ in logits], np.zeros(len(logits), np.int64)
    randoms = [np.random.default_rng(None if seed is None else seed % 2**64) for _ in rows]
    for step in range(most):
        for index, row in enumerate(rows):
            if not row.has_ended:
                seen = [*prompts[index], *row.tokens]
                tokens[index] = token = rules.choose(logits[index], seen, step, step == most - 1, randoms[index])
                row.tokens += [] if token in rules.ends else [token]
                row.has_ended = token in rules.ends or should_stop(row.tokens)
        yield rows
        if all(row.has_ended for row in rows) or step == most - 1:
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
