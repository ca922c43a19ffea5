"""`load`: a bundle as a function from raw inputs to predictions."""

from __future__ import annotations

import dataclasses
import functools
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL.Image import Image

from onnxpress.bundle.reading import Bundle, read_one_version
from onnxpress.errors import OnnxpressError, check_range
from onnxpress.measure.decoding import open_model
from onnxpress.measure.session import Session
from onnxpress.pipeline.arguments import Names, PathLike, as_names, as_path, as_providers
from onnxpress.results import Prediction
from onnxpress.samples.audio import Recording, decode_audio
from onnxpress.samples.formats.feeds import read_arrays
from onnxpress.samples.row import shown
from onnxpress.samples.sample import Kind, Sample
from onnxpress.samples.values import as_audio
from onnxpress.tasks.feeding.towers import checked_candidates
from onnxpress.tasks.generation.feeders import GeneratingFeeder
from onnxpress.tasks.generation.generator import Generator
from onnxpress.tasks.generation.writing import OnText, write

_USUAL_NEW_TOKENS = 256
Input = str | tuple[str, str] | os.PathLike[str] | Image | bytes | Mapping[str, Any]


class Model:
    """Call it with one input or many. It may be shared between threads."""

    def __init__(self, bundle: Bundle, precision: str | None, providers: tuple[str, ...], threads: int | None) -> None:
        self.task = bundle.manifest.task
        self.precision = precision or bundle.default_precision
        if not precision and bundle.manifest.models[self.precision].passed is False:
            raise OnnxpressError(
                f"Every file of {bundle.folder} fell short of its checks when it was built. Build it again with a "
                f"higher precision, or name one to use it anyway: --precision {self.precision} "
                f'(precision="{self.precision}" in Python).'
            )
        self._frontend = bundle.frontend()
        open_file = functools.partial(Session, providers=providers, threads=threads, lasting=True)
        self._run = open_model(bundle.model_path(precision), self._frontend.task.generates, open_file)

    def __call__(
        self,
        inputs: Input | Iterable[Input],
        *,
        query: str | None = None,
        labels: Names | None = None,
        batch_size: int = 32,
        chat: bool = False,
        max_new_tokens: int | None = None,
        on_text: OnText | None = None,
    ) -> list[Prediction]:
        """One prediction for each input, in order.

        An input is a text, a tuple of two texts, an image or its path, a mapping of arrays, or a recording: its path,
        its file's bytes, or {"array": ..., "sampling_rate": ...}. With `query`, each text is paired with it: a
        document to rank, or a context in which to find its answer. `labels` are a zero-shot classifier's candidates.

        A model that generates writes at most `max_new_tokens`, and gives `on_text` the number of an input and each
        piece of its text as it comes. With `chat`, a text is a message for it to answer.
        """
        check_range(batch_size, "--batch-size", 1, 65536)
        kind = self._frontend.task.kind
        one_pair = kind is Kind.PAIR and query is None and isinstance(inputs, tuple) and _is_pair(inputs)
        many = isinstance(inputs, Iterable) and not isinstance(inputs, str | bytes | Mapping) and not one_pair
        many = many and not (kind is Kind.AUDIO and isinstance(inputs, np.ndarray) and inputs.dtype.kind in "fi")
        items: Iterable[object] = inputs if many and isinstance(inputs, Iterable) else [inputs]
        samples = [self._sample(item, query) for item in items]
        if labels is not None:
            if not self._frontend.task.takes_candidates:
                raise OnnxpressError(f"{self.task} has no candidates to choose among. Leave out --labels.")
            candidates = checked_candidates(as_names(labels))
            samples = [dataclasses.replace(sample, candidates=candidates) for sample in samples]
        if isinstance(feeder := self._frontend.feeder, GeneratingFeeder) and isinstance(self._run, Generator):
            check_range(max_new_tokens, "--max-new-tokens", 1, 10**6)
            samples = [dataclasses.replace(sample, is_chat=chat) for sample in samples]
            return write(feeder, self._run, samples, max_new_tokens or _USUAL_NEW_TOKENS, batch_size, on_text)
        if chat or max_new_tokens is not None:
            raise OnnxpressError(f"This model generates no text. Leave out {'--chat' if chat else '--max-new-tokens'}.")
        return self._frontend.predict(self._run, samples, batch_size)

    def _sample(self, item: object, query: str | None) -> Sample:
        task = self._frontend.task
        reads_pairs = task.kind in (Kind.TEXT, Kind.PAIR) and task.takes_pairs
        if query is not None and not reads_pairs:
            raise OnnxpressError(f"{task.name} takes one input at a time. Leave out --query.")
        if task.kind is Kind.IMAGE and isinstance(item, str | os.PathLike | Image):
            return Sample(image=item if isinstance(item, Image) else Path(item))
        if task.kind is Kind.AUDIO:
            return Sample(audio=_audio(item))
        if task.kind is Kind.FEED and isinstance(item, Mapping):
            return Sample(feed={name: np.asarray(array) for name, array in item.items()})
        if task.kind is Kind.FEED and isinstance(item, str | os.PathLike):
            return Sample(feed=read_arrays(Path(item)))
        if reads_pairs and query is not None and isinstance(item, str):
            return Sample(query, item)
        if reads_pairs and query is None and isinstance(item, tuple | list) and _is_pair(item):
            return Sample(*item)
        if task.kind is Kind.TEXT and isinstance(item, str):
            return Sample(item)
        wanted = {
            Kind.TEXT: "texts",
            Kind.PAIR: "a --query with texts, or tuples of two texts",
            Kind.IMAGE: "images or their paths",
            Kind.FEED: ".npz files, or mappings of arrays",
        }
        raise OnnxpressError(f"{task.name} takes {wanted[task.kind]}, but was given one {type(item).__name__} alone.")


def _is_pair(item: tuple[object, ...] | list[object]) -> bool:
    return len(item) == 2 and all(isinstance(part, str) for part in item)


def _audio(item: object) -> Path | Recording:
    try:
        audio = as_audio(item, Path())
    except ValueError as error:
        raise OnnxpressError(f"The input {shown(item)} {error}. Give a recording or the path of one.") from None
    if audio is None:
        raise OnnxpressError("An input is empty. Give a recording or the path of one.")
    return decode_audio(audio, "given as bytes") if isinstance(audio, bytes) else audio


def load(bundle: PathLike, *, precision: str | None = None, provider: Names = (), threads: int | None = None) -> Model:
    """Open a bundle's file of one precision. Imports no PyTorch.

    By default that is the first quantized one that passed its checks, or fp32 if only that did. One that was not
    checked comes after those, and one that fell short is opened only if `precision` names it.
    """
    providers = as_providers(provider)
    return read_one_version(as_path(bundle), lambda opened: Model(opened, precision, providers, threads))
