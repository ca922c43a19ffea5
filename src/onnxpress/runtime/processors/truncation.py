"""Truncate long texts as the `tokenizers` library does, in memory proportional to the token limit and not to the text.

The library itself encodes the whole text, keeps every piece that overflows and, for a pair, every combination of them.
"""

from __future__ import annotations

import copy
from typing import NamedTuple

from tokenizers import Encoding, Tokenizer, models, processors

from onnxpress.errors import OnnxpressError

# All four count characters.
CONTEXT = 1024  # how far a normalizer, an added token or a merge is taken to reach
LONGEST_WORD = 100_000  # a word is read to its end up to here; some tokenizers take a whole text for one word
WINDOW = 16_384  # a long text's tokens are counted in slices of this size
MOST_READ = 1_000_000  # enough for a model of 100,000 tokens; tokenizing takes up to 200 bytes a character
MOST_CHARACTERS_A_TOKEN = 200


class Windows(NamedTuple):
    whole: Encoding  # the whole input as one row, without truncation
    rows: list[Encoding]
    step: int  # from the first token of one window to that of the next
    is_cut: bool  # the question was too long


class TruncatingTokenizer:
    def __init__(self, tokenizer: Tokenizer, max_length: int, from_left: bool = False) -> None:
        """This removes the padding, truncation and post-processor from `tokenizer`, to apply them separately."""
        self.max_length, self.direction = max_length, "left" if from_left else "right"
        self._joiner = Tokenizer(models.BPE())  # it only post-processes, and so needs no vocabulary
        # Even an empty post-processor gives the second text of a pair its type id.
        self._joiner.post_processor = tokenizer.post_processor or processors.Sequence([])
        self._finisher = self._truncating_joiner()
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.post_processor = None
        self._bare = tokenizer

    def cut_to(self, max_length: int) -> TruncatingTokenizer:
        """Return a copy with another limit, which shares the vocabulary."""
        other = copy.copy(self)
        other.max_length = max_length
        other._finisher = other._truncating_joiner()
        return other

    def _truncating_joiner(self) -> Tokenizer:
        joiner = Tokenizer(models.BPE())
        joiner.post_processor = self._joiner.post_processor
        joiner.enable_truncation(self.max_length, direction=self.direction)
        return joiner

    def encode(self, text: str, pair: str | None = None, add_special_tokens: bool = True) -> Encoding:
        """Encode and truncate a text or a pair. `overflowing` tells whether tokens were cut, but holds only some."""
        enough = self.max_length + 2  # for either text to be too long, and still shorter than the other
        first = self.kept(text, enough)
        if pair is None:
            return self._finisher.post_process(first, None, add_special_tokens)
        second = self.kept(pair, enough)
        if len(first) == len(second) == enough:  # if the room is odd, the longer text gets the extra token
            count = self._count if len(text) + len(pair) <= MOST_READ else len  # counting so many would take seconds
            shorter = second if count(text) > count(pair) else first
            shorter.truncate(enough - 1, direction=self.direction)
        return self._finisher.post_process(first, second, add_special_tokens)

    def encode_before(self, text: str, pair: str) -> Encoding:
        """Encode a pair, truncating only `text`."""
        second = self.kept(pair, self.max_length)
        if (room := self.max_length - self._joiner.num_special_tokens_to_add(True) - len(second)) < 1:
            raise OnnxpressError(f"A label's hypothesis fills the model's {self.max_length:,} tokens. Shorten it.")
        return self._joiner.post_process(self.kept(text, room), second)

    def from_ids(self, ids: list[int]) -> Encoding:
        """Wrap token ids in an Encoding, truncated as a text would be."""
        # The library makes an Encoding only by encoding, so each id is a word of a vocabulary made for the purpose.
        vocabulary = Tokenizer(models.WordLevel({str(id): id for id in ids}))
        tokens = vocabulary.encode(list(map(str, ids)), is_pretokenized=True)
        return self._finisher.post_process(tokens, None, False)

    def windows(self, text: str, question: str | None) -> Windows:
        """Split `text` into overlapping windows that each fit the model. The question, if any, starts each window."""
        lead = [] if question is None else [self.kept(question, self.max_length // 2)]
        is_cut = any(part.overflowing for part in lead)
        if question is not None and is_cut:  # tokens that overflow would be paired with every window
            return self.windows(text, question[: min(lead[0].offsets[-1][1], len(question) - 1)])._replace(is_cut=True)
        room = self.max_length - self._joiner.num_special_tokens_to_add(bool(lead)) - sum(map(len, lead))
        overlap, tokens = window_overlap(self.max_length), self._bare.encode(text)

        def joined(part: Encoding) -> Encoding:
            return self._joiner.post_process(lead[0], part) if lead else self._joiner.post_process(part)

        whole = joined(tokens)
        tokens.truncate(room, stride=min(overlap, room - 1))
        # One at a time: in what overflows, the post-processor leaves the second text with the type id of the first.
        rows = [joined(part) for part in (tokens, *tokens.overflowing)]
        return Windows(whole, rows, max(room - overlap, 1), False)

    def kept(self, text: str, count: int) -> Encoding:
        """Return the first `count` tokens (the last, if truncating on the left), tokenizing no more than is needed."""
        size, is_left = 4 * count + 2 * CONTEXT, self.direction == "left"
        while True:
            tokens = self._bare.encode(text[-size:] if is_left else text[:size])
            if size >= len(text) or _is_settled(tokens, count, size, is_left):
                break
            if size >= (most := max(MOST_READ, 10 * count)):
                raise OnnxpressError(
                    f"A text has {len(text):,} characters, and {most:,} of them make fewer than the model's "
                    f"{self.max_length:,} tokens, as spaces or one endless word would. Shorten it."
                )
            size = min(2 * size, most)
        # Each truncation replaces `overflowing`, so truncating twice leaves only one token in it.
        tokens.truncate(count + 1, direction=self.direction)
        tokens.truncate(count, direction=self.direction)
        return tokens

    def _count(self, text: str) -> int:
        count = 0
        for start in range(0, len(text), WINDOW):
            before = min(start, CONTEXT)
            tokens = self._bare.encode(text[start - before : start + WINDOW + CONTEXT])
            count += sum(before <= begin < before + WINDOW for begin, _ in tokens.offsets)
        return count


def window_overlap(max_length: int) -> int:
    """Return the overlap between windows, in tokens. BERT's question answering uses 128."""
    return min(128, max_length // 4)


def _is_settled(tokens: Encoding, count: int, size: int, is_left: bool) -> bool:
    """Whether reading beyond these `size` characters could not change the `count` tokens that are kept."""
    if len(tokens) <= count:
        return False
    words, (first_cut, farthest) = tokens.word_ids, (-count - 1, 0) if is_left else (count, -1)
    margin = tokens.offsets[first_cut][0] if is_left else size - tokens.offsets[first_cut][1]
    return bool(margin >= (LONGEST_WORD if words[first_cut] == words[farthest] else CONTEXT))
