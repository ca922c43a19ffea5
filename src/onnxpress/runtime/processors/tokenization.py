"""Texts to token ids."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from tokenizers import Encoding, Tokenizer

from onnxpress.errors import OnnxpressError, first_line
from onnxpress.runtime.processors.prompt import PairPrompt
from onnxpress.runtime.processors.truncation import TruncatingTokenizer
from onnxpress.runtime.tensors import Array

USUAL_MAX_LENGTH = 512  # for a model that names none


@dataclass(frozen=True)
class TextSettings:
    """What tokenizer.json does not say."""

    max_length: int
    pad_id: int = 0
    pad_left: bool = False
    mask_token: str | None = None
    lower_case: bool = False
    prefix: str = ""
    model_max_length: int | None = None  # what the graph can take, which may be more than texts are cut to
    # For a language model that ranks: the template around a query and a document, the tokens whose logits it gives,
    # and what that is divided by.
    prompt: str | None = None
    score_tokens: Sequence[str] | None = None
    score_temperature: float | None = None
    chat_prompt: str | None = None  # for a model that generates: what its chat template makes of one message


def parse_tokenizer(tokenizer_json: str) -> Tokenizer:
    try:
        return Tokenizer.from_str(tokenizer_json)
    except Exception as error:  # the library raises nothing narrower
        raise OnnxpressError(f"tokenizer.json is damaged ({first_line(error)}). Fetch it again.") from error


class TextTokenizer:
    def __init__(self, tokenizer_json: str, settings: TextSettings) -> None:
        self.settings, self._json = settings, tokenizer_json
        bare = parse_tokenizer(tokenizer_json)
        self._encoder: TruncatingTokenizer | PairPrompt
        if settings.prompt is None:
            self._encoder = TruncatingTokenizer(bare, settings.max_length)
        else:
            self._encoder = PairPrompt(settings.prompt, bare, settings.max_length)
        self.decode, self.token_to_id = bare.decode, bare.token_to_id

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """The library's own, to save or compare with. A user's text goes to `tokenize`, which bounds the memory."""
        tokenizer = parse_tokenizer(self._json)
        tokenizer.no_padding()
        if self.settings.prompt is None:
            tokenizer.enable_truncation(self.settings.max_length)
        else:
            tokenizer.no_truncation()
        return tokenizer

    def tokenize(self, text: str, pair: str | None) -> Encoding:
        parts = [self.settings.prefix + text, *([] if pair is None else [pair])]
        parts = [valid_text(part.lower() if self.settings.lower_case else part) for part in parts]
        if isinstance(self._encoder, PairPrompt):
            return self._encoder.tokenize(parts[0], "" if pair is None else parts[1])
        return self._encoder.encode(parts[0], None if pair is None else parts[1])

    def tokenize_chat(self, prompt: str) -> Encoding:
        """A chat's prompt spells out its own special tokens."""
        assert isinstance(self._encoder, TruncatingTokenizer)
        return self._encoder.encode(valid_text(prompt), add_special_tokens=False)

    def pad(self, rows: Sequence[Encoding]) -> dict[str, Array]:
        shape = (len(rows), max(1, *map(len, rows)))
        ids, mask, types = np.full(shape, self.settings.pad_id), np.zeros(shape, np.int64), np.zeros(shape, np.int64)
        for index, row in enumerate(rows):
            place = slice(shape[1] - len(row), None) if self.settings.pad_left else slice(len(row))
            ids[index, place], mask[index, place], types[index, place] = row.ids, 1, row.type_ids
        positions = np.maximum(mask.cumsum(1) - 1, 0)
        return {"input_ids": ids, "attention_mask": mask, "token_type_ids": types, "position_ids": positions}


def valid_text(text: str) -> str:
    """A lone surrogate, as a badly decoded file or argument leaves, is not text that a tokenizer takes."""
    return text.encode(errors="replace").decode()
