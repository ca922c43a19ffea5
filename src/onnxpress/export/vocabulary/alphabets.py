"""Find the alphabets that some texts are written in.

An alphabet is a whole script, such as Cyrillic or Han. Latin is the exception, since most of a multilingual vocabulary
is in it: a to z are always kept, and each further letter, such as é, only if the texts use it.
"""

from __future__ import annotations

import functools
import itertools
import re
import sys
import unicodedata
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from onnxpress.runtime.processors.tokenization import is_letter

# A foreign name or a garbled character in a few rows should not cost megabytes. Both are shares of all the letters.
_LEAST_FOR_A_SCRIPT, _LEAST_FOR_A_LATIN_LETTER = 1e-3, 1e-4
_LEAST_OF_THE_TEXTS = 0.02  # a short query has few letters, so an alphabet is also kept for this share of the texts
_LATIN = "Latin"


@dataclass(frozen=True)
class Alphabets:
    letters: frozenset[str]
    names: tuple[str, ...]  # each script, and each Latin letter beyond a to z
    too_rare: tuple[str, ...]  # the same, for those that the texts have and that were left out

    def spells(self, text: str) -> bool:
        """Whether the alphabets have every letter of `text`. Digits, punctuation, symbols and spaces always pass."""
        return text.isascii() or all(item in self.letters or not is_letter(item) for item in text)

    def ranges(self) -> str:
        """Return the letters as the ranges of a regular expression's class, in a form that JavaScript reads too."""
        codes = sorted(map(ord, self.letters))
        runs = ([code for _, code in run] for _, run in itertools.groupby(enumerate(codes), lambda at: at[1] - at[0]))
        return "".join(f"{chr(run[0])}-{chr(run[-1])}" for run in runs)


def find_alphabets(texts: Iterable[str], always: str) -> Alphabets:
    """Find the alphabets that are common in `texts`. Those of `always`, such as a prompt, are kept even if rare."""
    counts, in_texts, all_texts = Counter[str](), Counter[str](), 0
    for text in texts:
        counts.update(text)
        in_texts.update(() if text.isascii() else {_name(letter) for letter in set(text) if is_letter(letter)})
        all_texts += 1
    by_name: Counter[str] = Counter()
    for letter in filter(is_letter, counts):
        by_name[_name(letter)] += counts[letter]
    kept = {_LATIN, *(_name(character) for character in always if is_letter(character))}
    for name, count in by_name.items():
        least = _LEAST_FOR_A_LATIN_LETTER if len(name) == 1 else _LEAST_FOR_A_SCRIPT
        if count >= least * by_name.total() or in_texts[name] >= _LEAST_OF_THE_TEXTS * all_texts:
            kept.add(name)
    whole = frozenset(letter for letter, name in _every_letter().items() if name in kept)
    order = sorted(kept, key=lambda name: (len(name) == 1, name))
    return Alphabets(whole, tuple(order), tuple(sorted(by_name.keys() - kept)))


@functools.lru_cache(1 << 14)
def _name(letter: str) -> str:
    """Name the letter's script by its Unicode name. A Latin letter beyond a to z is named by its lower case."""
    script = re.split("[ -]", unicodedata.name(letter, "other"))[0].title()
    if script != _LATIN or letter.isascii():
        return "Han" if script == "Cjk" else script
    return letter.lower() if len(letter.lower()) == 1 else letter


@functools.cache
def _every_letter() -> dict[str, str]:
    return {letter: _name(letter) for letter in filter(is_letter, map(chr, range(sys.maxunicode + 1)))}
