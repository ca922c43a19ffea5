"""Fill a reranker's prompt with a query and a document, truncating only those two and never the prompt's own text."""

from __future__ import annotations

import copy
import re

from tokenizers import Encoding, Tokenizer

from onnxpress.errors import OnnxpressError
from onnxpress.runtime.processors.truncation import MOST_CHARACTERS_A_TOKEN, MOST_READ, TruncatingTokenizer

QUERY, DOCUMENT = "{query}", "{document}"


class PairPrompt:
    def __init__(self, template: str, tokenizer: Tokenizer, max_length: int) -> None:
        # The prompt's three stretches of text, with the two fields between them.
        self._parts = re.split(f"({re.escape(QUERY)}|{re.escape(DOCUMENT)})", template)
        # Tokenize past the limit, to tell by how much a filled prompt is too long.
        self._tokenizer, self._max_length = TruncatingTokenizer(tokenizer, 2 * max_length), max_length
        self._room = max_length - len(self._filled("", ""))
        if self._room < 2:
            raise OnnxpressError(f"The prompt alone fills the model's {max_length} tokens. Give a shorter --prompt.")

    def cut_to(self, max_length: int) -> PairPrompt:
        """Return a copy with a lower limit, which shares the vocabulary."""
        other = copy.copy(self)
        other._max_length, other._room = max_length, self._room - (self._max_length - max_length)
        return other

    def tokenize(self, query: str, document: str) -> Encoding:
        # No real token has this many characters, so what is dropped here could never have been kept.
        most = min(MOST_CHARACTERS_A_TOKEN * self._max_length, MOST_READ // 2)
        is_cut, query, document = max(len(query), len(document)) > most, query[:most], document[:most]
        whole = self._filled(query, document)
        if len(whole) <= self._max_length and not is_cut:
            return whole
        query_tokens, document_tokens, room = self._encode(query), self._encode(document), self._room
        while len(whole) > self._max_length:  # tokens can split where a field meets the prompt
            # Truncate the document first, but leave it at least half of the room.
            for_query = min(len(query_tokens), max(room - len(document_tokens), room // 2))
            whole = self._filled(
                _cut(query, query_tokens, for_query), _cut(document, document_tokens, room - for_query)
            )
            room -= max(len(whole) - self._max_length, 1)
        marked = Encoding.merge([whole, whole])
        marked.truncate(len(whole))  # this fills `overflowing`, by which callers see that the text was cut
        return marked

    def _filled(self, query: str, document: str) -> Encoding:
        fields = {QUERY: query, DOCUMENT: document}
        return self._encode("".join(fields.get(part, part) for part in self._parts))

    def _encode(self, text: str) -> Encoding:
        return self._tokenizer.encode(text, add_special_tokens=False)


def _cut(text: str, tokens: Encoding, count: int) -> str:
    return text if count >= len(tokens) else text[: tokens.offsets[max(count, 0)][0]]
