"""Tokenize texts with the model's prompt, chat template, truncation and padding."""

from __future__ import annotations

import copy
import dataclasses
import functools
import re
import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from tokenizers import Encoding, Tokenizer

from onnxpress.errors import OnnxpressError, first_line
from onnxpress.runtime.processors.chat import ChatTemplate, Message
from onnxpress.runtime.processors.control_tokens import ControlTokenGuard
from onnxpress.runtime.processors.prompt import PairPrompt
from onnxpress.runtime.processors.truncation import MOST_CHARACTERS_A_TOKEN, MOST_READ, TruncatingTokenizer
from onnxpress.runtime.tensors import Array

USUAL_MAX_LENGTH = 512  # for a model that names none
NO_LIMIT = 1_000_000  # Transformers gives 1e30 for a maximum length that it does not know
_LIMITS_KEPT = 16
POOLING_MASK = "pooling_mask"  # an input of embedders that leave their prompt out of the pooling


@dataclass(frozen=True)
class TextSettings:
    """Tokenization settings that tokenizer.json does not hold."""

    max_length: int
    pad_id: int = 0
    pad_left: bool = False
    mask_token: str | None = None
    lower_case: bool = False
    prefix: str = ""  # the default prompt
    model_max_length: int | None = None  # what the graph can take, which may be more than texts are cut to
    # For a language model that ranks: the template around a query and a document, the tokens whose logits it gives,
    # and the temperature that the score is divided by.
    prompt: str | None = None
    score_tokens: Sequence[str] | None = None
    score_temperature: float | None = None
    truncate_left: bool = False  # a long text loses its start, and not its end
    prompts: Mapping[str, str] = field(default_factory=dict)  # by name; one of them may take the place of `prefix`
    pools_prompt: bool = True
    chat_template: str | None = None
    chat_variables: Mapping[str, Any] = field(default_factory=dict)
    control_tokens: Sequence[str] = ()  # in a message these are encoded as plain text, and not as themselves
    # If set, every text goes through the chat template: as a string ("flat"), or as a list of parts ("structured").
    message_format: str | None = None
    spaces_start_words: bool = False  # for entities: the tokenizer does not mark the pieces that continue a word
    # With a trimmed vocabulary: the letters whose tokens were all kept, as the ranges of a regular expression's class.
    alphabet: str | None = None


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
            self._encoder = TruncatingTokenizer(bare, settings.max_length, settings.truncate_left)
        else:
            self._encoder = PairPrompt(settings.prompt, bare, settings.max_length)
        self._bare = bare
        self.decode, self.token_to_id = bare.decode, bare.token_to_id
        self._special_ids = {id for id, token in bare.get_added_tokens_decoder().items() if token.special}
        template = settings.chat_template
        self.template = None if template is None else ChatTemplate(template, settings.chat_variables)
        guarded = settings.control_tokens
        self._guard = ControlTokenGuard(guarded, tokenizer_json, self.plain) if guarded else None
        self._outside = None if settings.alphabet is None else re.compile(f"[^{settings.alphabet}]")
        self._cut = functools.lru_cache(_LIMITS_KEPT)(self._with_limit)

    @property
    def size(self) -> int:
        return int(self._bare.get_vocab_size())

    def least_limit(self, is_pair: bool, prompt: str | None) -> int:
        """Return the lowest `max_length` that leaves room for a text beside the special tokens and the prompt."""
        return len(self.tokenize("", "" if is_pair else None, prompt)) + 2

    def cut_to(self, max_length: int | None) -> TextTokenizer:
        """Return a copy with another limit, which shares the vocabulary. For None, return this tokenizer."""
        return self if max_length is None else self._cut(max_length)

    def _with_limit(self, max_length: int) -> TextTokenizer:
        other = copy.copy(self)
        other.settings = dataclasses.replace(self.settings, max_length=max_length)
        other._encoder = self._encoder.cut_to(max_length)
        other._guard = self._guard and ControlTokenGuard(self.settings.control_tokens, self._json, other.plain)
        return other

    def normalized(self, text: str) -> str:
        """Return the text in the form in which the vocabulary's tokens spell it."""
        normalizer, text = self._bare.normalizer, self._cleaned(text)
        return str(normalizer.normalize_str(text)) if normalizer else text

    def has_other_alphabet(self, text: str) -> bool:
        """Whether the text has a letter for which a trimmed vocabulary may lack tokens. ASCII never has."""
        if self._outside is None or text.isascii():
            return False
        read = text[-MOST_READ:] if self.settings.truncate_left else text[:MOST_READ]
        return any(map(is_letter, set(self._outside.findall(self.normalized(read)))))

    @property
    def plain(self) -> TruncatingTokenizer:
        """The underlying truncating tokenizer, which adds no prompt and no template."""
        assert isinstance(self._encoder, TruncatingTokenizer)
        return self._encoder

    @functools.cached_property
    def tokenizer(self) -> Tokenizer:
        """A `tokenizers.Tokenizer` to save or compare with. User text goes to `tokenize`, which bounds memory use."""
        tokenizer = parse_tokenizer(self._json)
        tokenizer.no_padding()
        if self.settings.prompt is None:
            tokenizer.enable_truncation(self.settings.max_length, direction=self.plain.direction)
        else:
            tokenizer.no_truncation()
        return tokenizer

    def tokenize(self, text: str, pair: str | None, prompt: str | None = None) -> Encoding:
        """Tokenize a text or a pair, prefixed by `prompt` or else by the model's default prompt."""
        prompt = self.settings.prefix if prompt is None else prompt
        if self.settings.message_format is not None:
            return self._as_messages(text, pair, prompt)
        first, second = self._cleaned(prompt + text), None if pair is None else self._cleaned(pair)
        if isinstance(self._encoder, PairPrompt):
            return self._encoder.tokenize(first, second or "")
        return self._encoder.encode(first, second)

    def tokenize_chat(self, messages: Sequence[Message], variables: Mapping[str, Any] | None = None) -> Encoding:
        if self.template is None:
            raise OnnxpressError("This model has no chat template that works. Leave out --chat.")
        if guard := self._guard:
            return guard.encode(self._cleaned(self.template.render(guard.marked(messages), guard.marked(variables))))
        # A template spells out its own special tokens.
        return self.plain.encode(self._cleaned(self.template.render(messages, variables)), add_special_tokens=False)

    def start_of(self, text: str, tokens: int) -> str:
        """Return the start of `text` that makes at most `tokens` tokens."""
        if tokens >= self.settings.max_length:
            return text
        offsets = self._bare.encode(
            valid_text(text[: min(MOST_CHARACTERS_A_TOKEN * tokens, MOST_READ)]), add_special_tokens=False
        ).offsets
        return text[: offsets[tokens - 1][1]] if len(offsets) > tokens else text

    def prompt_length(self, prompt: str | None) -> int:
        """Return how many leading tokens sentence-transformers counts as the prompt."""
        prompt = self.settings.prefix if prompt is None else prompt
        ids = self.tokenize("", None, prompt).ids if prompt else []
        return len(ids) - bool(self._special_ids.intersection(ids[-1:]))

    def _cleaned(self, text: str) -> str:
        return valid_text(text.lower() if self.settings.lower_case else text)

    def _as_messages(self, text: str, pair: str | None, prompt: str) -> Encoding:
        """Tokenize through the chat template. As in sentence-transformers, truncation keeps the template's suffix."""

        def message(role: str, content: str) -> Message:
            is_flat = self.settings.message_format == "flat"
            return {"role": role, "content": content if is_flat else [{"type": "text", "text": content}]}

        def encoded(first: str, second: str) -> Encoding:
            turns = [("user", first)] if pair is None else [("query", first), ("document", second)]
            if prompt:
                turns.insert(0, ("system", prompt))
            return self.tokenize_chat([message(*turn) for turn in turns])

        tokens = encoded(text, pair or "")
        if not tokens.overflowing or self.settings.truncate_left:
            return tokens
        ending, other = encoded("0", "0"), encoded("1 2 3 4", "1 2 3 4")
        pairs = zip(reversed(ending.ids), reversed(other.ids), strict=False)
        if not (shared := next((count for count, (left, right) in enumerate(pairs) if left != right), 0)):
            return tokens
        ending.truncate(shared, direction="left")
        tokens.truncate(len(tokens) - shared)
        return Encoding.merge([tokens, ending])

    def pad(self, rows: Sequence[Encoding], least: int = 1) -> dict[str, Array]:
        shape = (len(rows), max(least, 1, *map(len, rows)))
        ids, mask, types = np.full(shape, self.settings.pad_id), np.zeros(shape, np.int64), np.zeros(shape, np.int64)
        for index, row in enumerate(rows):
            place = slice(shape[1] - len(row), None) if self.settings.pad_left else slice(len(row))
            ids[index, place], mask[index, place], types[index, place] = row.ids, 1, row.type_ids
        positions = np.maximum(mask.cumsum(1) - 1, 0)
        return {"input_ids": ids, "attention_mask": mask, "token_type_ids": types, "position_ids": positions}


def is_letter(character: str) -> bool:
    """Accents and vowel signs that combine with a letter count as letters."""
    return unicodedata.category(character)[0] in "LM"


def valid_text(text: str) -> str:
    """Replace lone surrogates, which badly decoded input leaves and tokenizers reject."""
    return text.encode(errors="replace").decode()
