"""Cut generated text before the first stop string, even if that string spans several tokens."""

from __future__ import annotations

from collections.abc import Callable, Sequence

_UNFINISHED = "\ufffd"  # what the first bytes of a character decode to, until the rest have come


class StopStrings:
    def __init__(self, strings: str | Sequence[str] | None, decode: Callable[[Sequence[int]], str]) -> None:
        self._strings, self._decode = [strings] if isinstance(strings, str) else strings or (), decode

    def are_met(self, tokens: Sequence[int]) -> bool:
        return bool(self._strings) and any(map(self._decode(tokens).__contains__, self._strings))

    def text(self, tokens: Sequence[int]) -> str:
        text = self._decode(tokens)
        return text[: min((text.find(string) for string in self._strings if string in text), default=None)]

    def settled(self, tokens: Sequence[int]) -> str:
        """Return the text that is safe to stream: no later token can change it or turn its end into a stop string."""
        text = self.text(tokens).rstrip(_UNFINISHED)
        starts = range(max(len(text) - max(map(len, self._strings), default=0), 0), len(text))
        return text[: next((at for at in starts if any(s.startswith(text[at:]) for s in self._strings)), None)]
