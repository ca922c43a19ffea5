"""`load` and `run`: a bundle as a function from raw inputs to predictions."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterable, Mapping
from typing import Any

from PIL.Image import Image

from onnxpress.arguments import Names, PathLike, as_names, as_path, as_providers
from onnxpress.errors import OnnxpressError, check_range
from onnxpress.results import Prediction
from onnxpress.runtime.bundle import Bundle, read_one_version
from onnxpress.runtime.processors.processor import Call, OnText
from onnxpress.runtime.session import Session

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
        self._processor = bundle.processor()
        open_file = functools.partial(Session, providers=providers, threads=threads, lasting=True)
        self._run = self._processor.open(bundle.model_path(precision), open_file)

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
        prompt_name: str | None = None,
        language: str | None = None,
    ) -> list[Prediction]:
        """One prediction for each input, in order.

        An input is a text, a tuple of two texts, an image or its path, a mapping of arrays, or a recording: its path,
        its file's bytes, or {"array": ..., "sampling_rate": ...}. With `query`, each text is paired with it: a
        document to rank, or a context in which to find its answer. `labels` are a zero-shot classifier's candidates.
        `prompt_name` chooses one of an embedder's or a ranker's prompts, and `language` is the one spoken.

        A model that generates writes at most `max_new_tokens`, and gives `on_text` the number of an input and each
        piece of its text as it comes. With `chat`, a text is a message for it to answer.
        """
        check_range(batch_size, "--batch-size", 1, 65536)
        candidates = None if labels is None else as_names(labels)
        call = Call(query, candidates, bool(chat), max_new_tokens, batch_size, on_text, prompt_name, language)
        return self._processor(self._run, inputs, call)


def load(bundle: PathLike, *, precision: str | None = None, provider: Names = (), threads: int | None = None) -> Model:
    """Open a bundle's file of one precision. Imports no PyTorch.

    By default that is the first quantized one that passed its checks, or fp32 if only that did. One that was not
    checked comes after those, and one that fell short is opened only if `precision` names it.
    """
    providers = as_providers(provider)
    return read_one_version(as_path(bundle), lambda opened: Model(opened, precision, providers, threads))


def run(
    bundle: PathLike,
    inputs: Input | Iterable[Input],
    *,
    query: str | None = None,
    labels: Names | None = None,
    precision: str | None = None,
    provider: Names = (),
    threads: int | None = None,
    batch_size: int = 32,
    chat: bool = False,
    max_new_tokens: int | None = None,
    on_text: OnText | None = None,
    prompt_name: str | None = None,
    language: str | None = None,
) -> list[Prediction]:
    """One prediction for each input. To call a model more than once, use `load`."""
    model = load(bundle, precision=precision, provider=provider, threads=threads)
    return model(
        inputs,
        query=query,
        labels=labels,
        batch_size=batch_size,
        chat=chat,
        max_new_tokens=max_new_tokens,
        on_text=on_text,
        prompt_name=prompt_name,
        language=language,
    )
