"""The tokens that the `tokenizers` library keeps of a long text, in memory that follows the limit and not the text.

The library itself encodes the whole text, keeps every piece that overflows and, for a pair, every combination of them.
"""

from __future__ import annotations

from tokenizers import Encoding, Tokenizer, models, processors

# All three count characters.
CONTEXT = 1024  # how far a normalizer, an added token or a merge is taken to reach
LONGEST_WORD = 100_000  # a word is read to its end up to here; some tokenizers take a whole text for one word
WINDOW = 16_384  # in which tokens are counted


class TruncatingTokenizer:
    def __init__(self, tokenizer: Tokenizer, max_length: int) -> None:
        """`tokenizer` loses its padding, its truncation and its post-processor, which are applied apart from it."""
        self._max_length = max_length
        self._finisher = Tokenizer(models.BPE())  # it only post-processes, and so needs no vocabulary
        # Even an empty post-processor gives the second text of a pair its type id.
        self._finisher.post_processor = tokenizer.post_processor or processors.Sequence([])
        self._finisher.enable_truncation(max_length)
        tokenizer.no_padding()
        tokenizer.no_truncation()
        tokenizer.post_processor = None
        self._bare = tokenizer

    def encode(self, text: str, pair: str | None = None, add_special_tokens: bool = True) -> Encoding:
        """Its `overflowing` is empty unless tokens were cut, but does not hold them all."""
        enough = self._max_length + 2  # for either text to be too long, and still shorter than the other
        first = self._leading(text, enough)
        if pair is None:
            return self._finisher.post_process(first, None, add_special_tokens)
        second = self._leading(pair, enough)
        if len(first) == len(second) == enough:  # of an odd number of places, the longer text gets one more
            (second if self._count(text) > self._count(pair) else first).truncate(enough - 1)
        return self._finisher.post_process(first, second, add_special_tokens)

    def _leading(self, text: str, count: int) -> Encoding:
        """The text's first `count` tokens, or all that it has."""
        size = 4 * count + 2 * CONTEXT
        tokens = self._bare.encode(text[:size])
        while size < len(text) and not _is_settled(tokens, count, size):
            size *= 2
            tokens = self._bare.encode(text[:size])
        # Each cut replaces the overflow of the one before, so a single token is left of it.
        tokens.truncate(count + 1)
        tokens.truncate(count)
        return tokens

    def _count(self, text: str) -> int:
        count = 0
        for start in range(0, len(text), WINDOW):
            before = min(start, CONTEXT)
            tokens = self._bare.encode(text[start - before : start + WINDOW + CONTEXT])
            count += sum(before <= begin < before + WINDOW for begin, _ in tokens.offsets)
        return count


def _is_settled(tokens: Encoding, count: int, size: int) -> bool:
    """Whether the first `count` tokens of a text's first `size` characters stay the same whatever follows."""
    if len(tokens) <= count:
        return False
    words, ahead = tokens.word_ids, size - tokens.offsets[count][1]
    return bool(ahead >= (LONGEST_WORD if words[count] == words[-1] else CONTEXT))
