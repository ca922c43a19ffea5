"""The settings and files of a bundle that a processor is made from."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from onnxpress.runtime.processors.tokenization import TextSettings, TextTokenizer


@dataclass(frozen=True)
class AnswerSettings:
    """How outputs become predictions, where config.json does not say."""

    activation: str | None = None  # of a classifier's or a ranker's logits, if not the task's usual one
    reads_whole: bool = True  # long inputs go by windows or chunks, if the task can join their answers
    languages: Mapping[str, str] = field(default_factory=dict)  # a speech model's language codes, by English name
    not_followed: Sequence[str] = ()  # settings of generation_config.json
    candidates: Sequence[str] = ()  # a zero-shot classifier's default labels, where config.json names other classes
    most_active: int | None = None  # an answer keeps only so many of its highest weights or scores


@dataclass(frozen=True)
class ModelFiles:
    """A folder's config and processor files."""

    read: Callable[[str], str]  # a file's text, by its name
    text: TextSettings | None  # from the manifest, as is the next
    answers: AnswerSettings = field(default_factory=AnswerSettings)

    def json(self, name: str) -> dict[str, Any]:
        return dict(json.loads(self.read(name)))

    def tokenizer(self) -> TextTokenizer:
        if self.text is None:
            raise ValueError("the manifest has no settings for its tokenizer")
        return TextTokenizer(self.read("tokenizer.json"), self.text)
