"""Sample the next token, applying temperature, top-k, top-p and min-p in the order that Transformers does."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxpress.runtime.tensors import Array

_USUAL_TOP_K = 50  # Transformers' default


@dataclass(frozen=True)
class Sampling:
    temperature: float
    top_k: int  # 0 keeps all
    top_p: float
    min_p: float

    @classmethod
    def of(cls, given: Mapping[str, Any]) -> Sampling | None:
        """Read the sampling settings from a generation config without nulls, or return None for greedy decoding."""
        if not given.get("do_sample") or given.get("temperature") == 0:
            return None
        return cls(
            given.get("temperature", 1), given.get("top_k", _USUAL_TOP_K), given.get("top_p", 1), given.get("min_p", 0)
        )

    def shares(self, logits: Array, fewest: int = 1) -> tuple[Array, Array]:
        """Return the tokens that pass the filters, the likeliest first, and their probabilities."""
        top_k = self.top_k and max(self.top_k, fewest)
        least = np.partition(logits, -top_k)[-top_k] if 0 < top_k < len(logits) else -np.inf
        tokens = np.flatnonzero(logits >= least)
        tokens = tokens[np.argsort(-logits[tokens], kind="stable")]
        weights = np.exp((logits[tokens].astype(np.float64) - logits[tokens[0]]) / self.temperature)
        before = (np.cumsum(weights) - weights) / weights.sum()
        count = max(int(((before < self.top_p) & (weights >= self.min_p)).sum()), fewest)
        return tokens[:count], weights[:count] / weights[:count].sum()

    def filtered(self, scores: Array, fewest: int) -> Array:
        """Return `scores` divided by the temperature, with minus infinity for the tokens that the filters remove."""
        kept, result = self.shares(scores, fewest)[0], np.full_like(scores, -np.inf)
        result[kept] = scores[kept] / self.temperature
        return result

    def draw(self, logits: Array, random: np.random.Generator) -> int:
        tokens, shares = self.shares(logits)
        return int(tokens[min(int(np.searchsorted(np.cumsum(shares), random.random(), "right")), len(tokens) - 1)])
