"""Generate tokens for a batch of prompts: greedily, by sampling, or by beam search."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from onnxpress.runtime.generation.decoder import Chosen, Steps
from onnxpress.runtime.generation.rules import Beams, Rules
from onnxpress.runtime.tensors import Array

Extension = tuple[int, int]  # the row to continue, as an index among its search's rows, and its next token


@dataclass
class Generated:
    """One prompt's new tokens so far, without the end token."""

    tokens: list[int] = field(default_factory=list)
    finish_reason: str | None = None  # "stop" or "length", once it has finished


@dataclass(frozen=True)
class Request:
    prompt: Sequence[int]
    most_steps: int
    rules: Rules
    seed: int | None = None
    should_stop: Callable[[list[int]], bool] = lambda tokens: False

    def scores(self, values: Array, tokens: list[int]) -> Array:
        step = len(tokens)
        return self.rules.applied(values, [*self.prompt, *tokens], step, step == self.most_steps - 1)

    def extended(self, tokens: list[int], token: int) -> Generated:
        is_last, is_end = len(tokens) == self.most_steps - 1, token in self.rules.ends
        longer = tokens if is_end else [*tokens, token]
        # An end token that the rules force at the last step still cuts the text short.
        has_stopped = not (is_last and self.rules.closing) if is_end else self.should_stop(longer)
        return Generated(longer, "stop" if has_stopped else "length" if is_last else None)


class _OnePath:
    """Greedy decoding or sampling, for one prompt."""

    def __init__(self, request: Request) -> None:
        self._request, self._random, self.best = request, _random(request.seed), Generated()

    def advance(self, logits: Array) -> list[Extension]:
        scores, sampling = self._request.scores(logits[0], self.best.tokens), self._request.rules.sampling
        token = sampling.draw(scores, self._random) if sampling else int(scores.argmax())
        self.best = self._request.extended(self.best.tokens, token)
        return [] if self.best.finish_reason else [(0, token)]


class _BeamSearch:
    """Beam search as in Transformers' `generate`. `best` stays empty until the search ends."""

    def __init__(self, request: Request, beams: Beams) -> None:
        self._request, self._beams, self._random, self.best = request, beams, _random(request.seed), Generated()
        self._running: list[list[int]] = [[]]
        self._totals = np.zeros(1, np.float32)  # each running beam's log probability
        self._finished: list[tuple[float, Generated]] = []  # the best first, scored with the length penalty

    def advance(self, logits: Array) -> list[Extension]:
        request, width = self._request, self._beams.width
        totals = np.stack(list(map(self._log_probabilities, logits, self._running))) + self._totals[:, None]
        length = max(len(self._running[0]) + 1 - request.rules.prompt_steps, 1)
        extensions: list[Extension] = []
        for rank, (beam, token) in enumerate(self._candidates(totals)):
            candidate = request.extended(self._running[beam], token)
            if candidate.finish_reason is None:
                extensions.append((beam, token))
            elif rank < width:
                self._finished.append((totals[beam, token] / length**self._beams.length_penalty, candidate))
        self._finished = sorted(self._finished, key=lambda item: -item[0])[:width]
        extensions = extensions[:width]
        if not extensions or self._is_settled(totals[extensions[0]], length):
            self.best = self._finished[0][1] if self._finished else Generated(self._running[0], "length")
            return []
        self._running = [[*self._running[beam], token] for beam, token in extensions]
        self._totals = np.array([totals[extension] for extension in extensions])
        return extensions

    def _log_probabilities(self, logits: Array, tokens: list[int]) -> Array:
        rules, scores = self._request.rules, self._request.scores(log_softmax(logits), tokens)
        if rules.sampling:  # keep more tokens than there are end tokens, so that the beam can continue
            scores = rules.sampling.filtered(scores, fewest=max(len(rules.ends), 1) + 1)
        return log_softmax(scores) if self._beams.renormalizes else scores

    def _candidates(self, totals: Array) -> list[Extension]:
        """Return the top (beam, token) pairs, best first, with spares in case every end token is among them."""
        flat, rules = totals.ravel(), self._request.rules
        count = min(max(2, 1 + len(rules.ends)) * self._beams.width, flat.size)
        # The largest values after adding Gumbel noise are a sample without replacement.
        keys = flat + self._random.gumbel(size=flat.size) if rules.sampling else flat
        chosen = np.argpartition(-keys, count - 1)[:count]
        ordered = chosen[np.lexsort((chosen, -flat[chosen]))]
        return [divmod(int(place), totals.shape[1]) for place in ordered if flat[place] > -np.inf]

    def _is_settled(self, best_running: float, length: int) -> bool:
        """Whether there are enough finished texts, and no running beam is expected to beat one of them."""
        beams = self._beams
        if len(self._finished) < beams.width:
            return False
        if beams.early_stopping == "never" and beams.length_penalty > 0:
            length = self._request.most_steps - self._request.rules.prompt_steps
        return beams.early_stopping is True or bool(
            best_running / length**beams.length_penalty <= self._finished[-1][0]
        )


def generate(steps: Steps, requests: Sequence[Request]) -> Iterator[list[Generated]]:
    """Yield every request's tokens so far after each step. A finished request leaves the batch."""
    searches = [_BeamSearch(item, item.rules.beams) if item.rules.beams else _OnePath(item) for item in requests]
    logits, active = next(steps), [(search, 1) for search in searches]
    while True:
        first, rows, tokens, going_on = 0, list[int](), list[int](), []
        for search, count in active:
            if extensions := search.advance(logits[first : first + count]):
                going_on.append((search, len(extensions)))
                rows += [first + row for row, _ in extensions]
                tokens += [token for _, token in extensions]
            first += count
        yield [search.best for search in searches]
        if not going_on:
            return
        is_unchanged = rows == list(range(len(logits)))
        logits, active = steps.send(Chosen(np.array(tokens), None if is_unchanged else np.array(rows))), going_on


def log_softmax(logits: Array) -> Array:
    lowered = logits - logits.max(-1, keepdims=True)
    result: Array = lowered - np.log(np.exp(lowered).sum(-1, keepdims=True))
    return result


def _random(seed: int | None) -> np.random.Generator:
    """Make a random generator for one request, so that its text does not depend on its batch."""
    return np.random.default_rng(None if seed is None else seed % 2**64)
