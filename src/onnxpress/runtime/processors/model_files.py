"""The settings and files of a bundle that a processor is made from."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from onnxpress.runtime.processors.tokenization import TextSettings, TextTokenizer


@dataclass(frozen=True)
class AnswerSettings:
    """Postprocessing settings that config.json does not hold."""

    activation: str | None = None  # of a classifier's or a ranker's logits, if not the task's usual one
    reads_whole: bool = True  # split long inputs into windows or chunks, if the task can merge their answers
    languages: Mapping[str, str] = field(default_factory=dict)  # a speech model's language codes, by English name
    not_followed: Sequence[str] = ()  # the settings of generation_config.json to ignore
    candidates: Sequence[str] = ()  # a zero-shot classifier's default labels, where config.json names other classes
    most_active: int | None = None  # an answer keeps only this many of its highest weights or scores
    similarity: str | None = None  # how an embedder's vectors are compared in a search, if not by their cosine


@dataclass(frozen=True)
class ModelFiles:
    """Gives a processor access to a bundle's config and preprocessing files."""

    read: Callable[[str], str]  # a file's text, by its name
    text: TextSettings | None  # this and `answers` come from the manifest
    answers: AnswerSettings = field(default_factory=AnswerSettings)

    def json(self, name: str) -> dict[str, Any]:
        return dict(json.loads(self.read(name)))

    def tokenizer(self) -> TextTokenizer:
        if self.text is None:
            raise ValueError("the manifest has no settings for its tokenizer")
        return TextTokenizer(self.read("tokenizer.json"), self.text)
