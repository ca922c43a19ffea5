"""Mark any speech recogniser against the data's transcripts."""

from __future__ import annotations

import unicodedata
from collections.abc import Callable, Sequence

import numpy as np

from onnxpress.graph.tensors import Array
from onnxpress.tasks.scoring import labelled
from onnxpress.tasks.task import Answer, Scorer, Vocabulary


def word_error_rate(transcribe: Callable[[Answer, Vocabulary], str]) -> Scorer:
    def tally(answers: Sequence[Answer], vocabulary: Vocabulary) -> Array:
        pairs = [(words(answer.sample.label or ""), words(transcribe(answer, vocabulary))) for answer in answers]
        return np.array([(edit_distance(spoken, heard), len(spoken)) for spoken, heard in pairs], float)

    return Scorer("word error rate", labelled, tally, lambda rows: float(rows[:, 0].sum() / max(rows[:, 1].sum(), 1)))


def words(text: str) -> list[str]:
    """Without letter case and punctuation, which many models do not write. An apostrophe parts no words."""
    folded = unicodedata.normalize("NFKC", text).casefold().replace("'", "").replace("\u2019", "")
    return "".join(" " if unicodedata.category(letter).startswith("P") else letter for letter in folded).split()


def edit_distance(left: Sequence[str], right: Sequence[str]) -> int:
    above = list(range(len(right) + 1))
    for count, word in enumerate(left, 1):
        row = [count]
        for place, other in enumerate(right):
            row.append(min(above[place] + (word != other), above[place + 1] + 1, row[place] + 1))
        above = row
    return above[-1]
