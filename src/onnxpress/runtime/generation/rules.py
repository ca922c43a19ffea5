"""The rules in a model's generation_config.json: which tokens may come next, and how many."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxpress.errors import OnnxpressError, unknown_choice
from onnxpress.runtime.generation.sampling import Sampling
from onnxpress.runtime.tensors import Array

Ids = tuple[int, ...]


@dataclass(frozen=True)
class Beams:
    width: int
    length_penalty: float
    early_stopping: bool | str  # True, False or "never", with the meanings that Transformers gives them
    renormalizes: bool

    @classmethod
    def of(cls, config: Mapping[str, Any]) -> Beams | None:
        if config.get("num_beams", 1) <= 1:
            return None
        return cls(
            config["num_beams"],
            config.get("length_penalty", 1.0),
            config.get("early_stopping", False),
            config.get("renormalize_logits", False),
        )


@dataclass(frozen=True)
class Rules:
    """The parsed generation_config.json. Each field acts as its setting does in Transformers' `generate`."""

    start: int | None  # the first token of an encoder-decoder model's decoder
    ends: Ids
    opening: tuple[Ids, ...]  # for each of the first steps, the only tokens allowed
    prompt_steps: int  # how many of those steps Transformers counts as prompt: Whisper's language and task
    closing: Ids  # the only tokens allowed at the last step
    suppressed: Ids
    suppressed_first: Ids  # at the step after the opening
    bad_words: tuple[Ids, ...]
    repetition_penalty: float
    no_repeat_ngram_size: int
    min_length: int
    min_new_tokens: int
    max_length: int | None
    max_new_tokens: int | None
    sampling: Sampling | None
    beams: Beams | None

    @classmethod
    def of(cls, stated: Mapping[str, Any]) -> Rules:
        config = {name: value for name, value in stated.items() if value is not None}
        starts = _ids(config.get("decoder_start_token_id")) or _ids(config.get("bos_token_id"))
        ends, speech = _ids(config.get("eos_token_id")), tuple(filter(None, _speech_opening(config)))
        words = [word for word in map(_ids, config.get("bad_words_ids", ())) if len(word) > 1 or word[0] not in ends]
        return cls(
            start=starts[0] if starts else None,
            ends=ends,
            opening=tuple(filter(None, (_ids(config.get("forced_bos_token_id")), *speech))),
            prompt_steps=len(speech),
            closing=_ids(config.get("forced_eos_token_id")),
            suppressed=_ids(config.get("suppress_tokens")),
            suppressed_first=_ids(config.get("begin_suppress_tokens")),
            bad_words=tuple(words),
            repetition_penalty=config.get("repetition_penalty") or 1.0,
            no_repeat_ngram_size=config.get("no_repeat_ngram_size", 0),
            min_length=0 if config.get("min_new_tokens") else config.get("min_length", 0),
            min_new_tokens=config.get("min_new_tokens", 0),
            max_length=config.get("max_length"),
            max_new_tokens=config.get("max_new_tokens"),
            sampling=Sampling.of(config),
            beams=Beams.of(config),
        )

    def most_steps(self, prompt_length: int) -> int | None:
        """Return how many tokens may follow a prompt, forced opening tokens included, or None if no limit is set."""
        if self.max_new_tokens is not None:
            return self.prompt_steps + self.max_new_tokens
        if self.max_length is None:
            return None
        # Whisper's `generate` adds the length of its prompt to max_length, and no other model's does.
        return self.prompt_steps + self.max_length if self.prompt_steps else self.max_length - prompt_length

    def applied(self, scores: Array, seen: Sequence[int], step: int, is_last: bool) -> Array:
        """Return one row's logits or log probabilities with penalties applied and banned tokens at minus infinity."""
        allowed = self.opening[step] if step < len(self.opening) else ()
        if allowed := self.closing if is_last and self.closing else allowed:
            forced = np.full_like(scores, -np.inf)
            forced[allowed[scores[list(allowed)].argmax()]] = 0
            return forced
        banned = [token for token in self._banned(seen, step) if token < len(scores)]
        if not banned and self.repetition_penalty == 1:
            return scores
        scores, repeated, penalty = scores.copy(), scores[list(seen)], self.repetition_penalty
        scores[list(seen)] = np.where(repeated < 0, repeated * penalty, repeated / penalty)
        scores[banned] = -np.inf
        return scores

    def _banned(self, seen: Sequence[int], step: int) -> Iterator[int]:
        yield from self.suppressed
        if step == len(self.opening):
            yield from self.suppressed_first
        if len(seen) < self.min_length or step - self.prompt_steps < self.min_new_tokens:
            yield from self.ends
        size = self.no_repeat_ngram_size
        ngrams = [tuple(seen[start : start + size]) for start in range(len(seen) - size + 1)] if size else []
        for word in (*self.bad_words, *ngrams):
            if word[:-1] == tuple(seen[len(seen) - len(word) + 1 :]):
                yield word[-1]


def _speech_opening(config: Mapping[str, Any]) -> list[Ids]:
    """Return the tokens allowed at each of Whisper's first steps: the language, the task, and no-timestamps."""
    languages, language, task = config.get("lang_to_id") or {}, config.get("language"), config.get("task")
    forced = [token for _, token in config.get("forced_decoder_ids") or ()]
    if (known := language_tokens(config)) and (language or task or not forced):
        tasks = config.get("task_to_id") or {}
        forced = [known.get(str(language).strip("<|>")), tasks.get(task or "transcribe")]
    opening = [_ids(token) or tuple(languages.values() if place == 0 else ()) for place, token in enumerate(forced)]
    last = _ids(config.get("no_timestamps_token_id"))
    return opening if last in opening[-1:] else [*opening, last]


def _ids(stated: int | list[int] | None) -> Ids:
    return () if stated is None else (stated,) if isinstance(stated, int) else tuple(map(int, stated))


def language_tokens(config: Mapping[str, Any]) -> dict[str, int]:
    """Map a speech model's language codes to their token ids. The result is empty for a monolingual model."""
    tokens = config.get("lang_to_id") if config.get("is_multilingual", True) else None
    return {token.strip("<|>"): id for token, id in (tokens or {}).items()}


def with_language(config: Mapping[str, Any], language: str, codes: Mapping[str, str]) -> dict[str, Any]:
    """Return `config` with its language set. `language` is a code, or one of the English names in `codes`."""
    if not (known := language_tokens(config)):
        raise OnnxpressError("This model transcribes only one language. Leave out --language.")
    if (code := codes.get(language.lower(), language.lower())) not in known:
        raise unknown_choice("language", language, known)
    return {**config, "language": code}
