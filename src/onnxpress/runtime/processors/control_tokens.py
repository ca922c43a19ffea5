"""Encode control tokens inside a user's message as plain text, as Transformers' `sanitize_control_tokens` does."""

from __future__ import annotations

import functools
import json
import re
from collections.abc import Mapping, Sequence
from typing import Any

from tokenizers import Encoding, Tokenizer

from onnxpress.errors import OnnxpressError
from onnxpress.runtime.processors.truncation import TruncatingTokenizer

_OPEN, _CLOSE = "\U0010fff0", "\U0010fff1"  # private-use characters, which carry a mark through the template


class ControlTokenGuard:
    """Prevents control-token injection: pass the messages through `marked`, render the template, then call `encode`."""

    def __init__(self, tokens: Sequence[str], tokenizer_json: str, encoder: TruncatingTokenizer) -> None:
        any_token = "|".join(map(re.escape, sorted(tokens, key=len, reverse=True)))
        self._token = re.compile(any_token)
        # A template's string methods may separate a mark from its token. The text is split at a lone mark too.
        self._marked = re.compile(f"{_OPEN}({any_token}){_CLOSE}|[{_OPEN}{_CLOSE}]")
        self._json, self._encoder = tokenizer_json, encoder

    def marked(self, given: Any) -> Any:
        if isinstance(given, str):
            return self._token.sub(rf"{_OPEN}\g<0>{_CLOSE}", given.replace(_OPEN, "").replace(_CLOSE, ""))
        if isinstance(given, Mapping):
            return {key: self.marked(value) for key, value in given.items()}
        return list(map(self.marked, given)) if isinstance(given, list | tuple) else given

    def encode(self, rendered: str) -> Encoding:
        most = self._encoder.max_length
        first, *rest = self._marked.split(rendered, maxsplit=most + 1)
        if not rest:
            return self._encoder.encode(first, add_special_tokens=False)
        if len(rest) > 2 * most:
            raise OnnxpressError(f"A text spells more control tokens than the model's {most:,} tokens. Shorten it.")
        ids = self._ids(first)
        for token, text in zip(rest[::2], rest[1::2], strict=True):
            ids += (self._spelled_out(token) if token else []) + (self._inner_ids(text) if text else [])
        return self._encoder.from_ids(ids)

    def _ids(self, text: str) -> list[int]:
        return list(self._encoder.kept(text, self._encoder.max_length + 2).ids)

    def _inner_ids(self, text: str, as_text: bool = False) -> list[int]:
        """Encode a fragment from mid-text. It goes after a newline, or SentencePiece would add a leading space."""

        def encoded(piece: str) -> list[int]:
            return (
                list(self._without_added_tokens.encode(piece, add_special_tokens=False).ids)
                if as_text
                else self._ids(piece)
            )

        newline, ids = self._ids("\n"), encoded(f"\n{text}")
        return ids[len(newline) :] if ids[: len(newline)] == newline else encoded(text)

    def _spelled_out(self, token: str) -> list[int]:
        ids = self._inner_ids(token, as_text=True)
        if self._without_added_tokens.token_to_id(token) in ids:
            raise OnnxpressError(f"A text holds {token!r}, which this tokenizer cannot read as plain text. Remove it.")
        return ids

    @functools.cached_property
    def _without_added_tokens(self) -> Tokenizer:
        plain = json.loads(self._json) | {"added_tokens": [], "truncation": None, "padding": None}
        return Tokenizer.from_str(json.dumps(plain))
