"""`Sample` is one example to run a model on, and `SampleSet` is a set of them with its origin."""

from __future__ import annotations

import dataclasses
import enum
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL.Image import Image

from onnxpress.runtime.media.audio import Recording
from onnxpress.runtime.tensors import Tensors

OUR_ORIGINS = ("built-in", "made-up")  # of the samples that are not the user's


class Kind(enum.Enum):
    """The kind of input that a task takes."""

    TEXT = "text"  # `text`, and `text_pair` where the data has one
    PAIR = "pair"  # `text` and `text_pair`: a query and a document, or a question and its context
    IMAGE = "image"
    AUDIO = "audio"
    FEED = "feed"  # the graph's inputs themselves

    @property
    def is_text(self) -> bool:
        return self in (Kind.TEXT, Kind.PAIR)


@dataclass(frozen=True)
class Columns:
    """What a task reads from a data file: the kind of its inputs, and the role of each column that it can use."""

    kind: Kind
    roles: tuple[str, ...] = ()  # in the order in which their columns are looked for
    takes_pairs: bool = False  # the model reads one text or a pair
    searches: bool = False  # queries with documents are searched, to see whether the results hold


TEXTS = Columns(Kind.TEXT, ("text", "tokens", "label"))
TEXTS_OR_PAIRS = Columns(Kind.TEXT, ("text", "tokens", "text_pair", "label"), takes_pairs=True)
SIMILAR_TEXTS = Columns(Kind.TEXT, ("text", "tokens", "text_pair", "score"), searches=True)
TAGGED_TEXTS = Columns(Kind.TEXT, ("text", "tokens", "tags"))
PAIRS = Columns(Kind.PAIR, ("text", "text_pair", "label", "score"))
IMAGES = Columns(Kind.IMAGE, ("image", "label"))
SPEECH = Columns(Kind.AUDIO, ("audio", "transcript"))
ARRAYS = Columns(Kind.FEED)


@dataclass(frozen=True, eq=False)
class Sample:
    text: str | None = None
    text_pair: str | None = None
    image: Path | Image | bytes | None = None  # a file is decoded only when its turn comes
    feed: Tensors | None = None  # with a batch axis
    audio: Path | Recording | bytes | None = None
    candidates: tuple[str, ...] | None = None  # labels to choose among, in place of the model's own
    template: str | None = None  # the template that turns a candidate into an NLI hypothesis
    is_query: bool = False  # for a model that encodes queries and documents differently
    prompt: str | None = None  # goes before `text`, in place of the model's default prompt
    max_length: int | None = None  # the number of tokens to cut it to, in place of the model's own limit
    messages: tuple[Mapping[str, Any], ...] | None = None  # a conversation to continue, in place of `text`
    chat_variables: Mapping[str, Any] | None = None  # for the chat template that renders `messages`
    continuation: tuple[int, ...] | None = None  # the tokens that the original model generates for this sample
    # The ground truth, if the data has it:
    label: str | None = None  # a class's name or number, a document's relevance, or a transcript
    score: float | None = None  # how alike the two texts are
    tokens: tuple[str, ...] | None = None  # the words of `text`
    tags: tuple[str, ...] | None = None  # one for each word
    row: str | None = None  # its location in the user's data, such as "line 7"; never its content
    id: str | None = None  # tells the samples of one build apart; a variation of a sample keeps it


@dataclass(frozen=True)
class Corpus:
    """Queries, and the documents that they are searched in."""

    queries: tuple[str, ...]
    documents: tuple[str, ...]
    relevance: tuple[Mapping[int, float], ...]  # for each query, the grade of each relevant document, by its index
    rows: tuple[int, ...]  # each document's row in the file that it came from, counted from 0
    all_rows: int  # in that file


@dataclass(frozen=True)
class SampleSet:
    samples: tuple[Sample, ...]
    origin: str  # "built-in", the file's name without its folder, or "given in Python"
    available: int  # how many there were to choose from
    notes: tuple[str, ...] = ()  # what was skipped or assumed, in sentences for the user
    corpus: Corpus | None = None  # if the data has queries and documents; the samples are then some of the documents

    @classmethod
    def numbered(
        cls, samples: Iterable[Sample], origin: str, available: int = 0, notes: tuple[str, ...] = ()
    ) -> SampleSet:
        own = tuple(dataclasses.replace(item, id=f"{origin} {number}") for number, item in enumerate(samples, 1))
        return cls(own, origin, available or len(own), notes)

    @property
    def built_in(self) -> bool:
        return self.origin == "built-in"
