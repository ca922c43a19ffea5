"""One example that a model can be run on, and a set of them with its origin."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy.typing as npt
from PIL.Image import Image

from onnxpress.samples.audio import Recording

OUR_ORIGINS = ("built-in", "made-up")  # of the samples that are not the user's


class Kind(enum.Enum):
    """What a task needs of each sample."""

    TEXT = "text"  # `text`, and `text_pair` where the data has one
    PAIR = "pair"  # `text` and `text_pair`: a query and a document, or a question and its context
    IMAGE = "image"
    AUDIO = "audio"
    FEED = "feed"  # the graph's inputs themselves


@dataclass(frozen=True, eq=False)
class Sample:
    text: str | None = None
    text_pair: str | None = None
    image: Path | Image | None = None
    feed: Mapping[str, npt.NDArray[Any]] | None = None  # with a batch axis
    audio: Path | Recording | None = None
    candidates: tuple[str, ...] | None = None  # labels to choose among for `image`, in place of the model's own
    is_chat: bool = False  # `text` is a message to the model, and not the start of a text
    continuation: tuple[int, ...] | None = None  # the tokens that the original generates for it
    # The right answer, where the data has one:
    label: str | None = None  # a class's name or number, a document's relevance, or a transcript
    score: float | None = None  # how alike the two texts are
    tokens: tuple[str, ...] | None = None  # the words of `text`
    tags: tuple[str, ...] | None = None  # one for each word
    row: str | None = None  # where the user's data has it, in words that quote nothing: "line 7"


@dataclass(frozen=True)
class SampleSet:
    samples: tuple[Sample, ...]
    origin: str  # "built-in", the file's name without its folder, or "given in Python"
    available: int  # how many there were to choose from
    notes: tuple[str, ...] = ()  # what was skipped or assumed, in sentences for the user

    @property
    def built_in(self) -> bool:
        return self.origin == "built-in"
