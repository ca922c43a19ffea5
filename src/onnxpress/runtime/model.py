"""`load` opens a bundle as a callable model, from raw inputs to predictions."""

from __future__ import annotations

import itertools
import logging
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from PIL.Image import Image

from onnxpress.arguments import Names, PathLike, as_path, as_providers
from onnxpress.call import EMBEDDING_OPTIONS, Call, listing, typed_as
from onnxpress.errors import OnnxpressError
from onnxpress.results import Prediction
from onnxpress.runtime.bundle import Bundle, open_bundle, read_one_version
from onnxpress.runtime.engines import FUSED, ONNX_RUNTIME, EngineChoice, choose_engine, why_distrusted, without_kernels
from onnxpress.runtime.manifest import MANIFEST
from onnxpress.runtime.opening import open_file
from onnxpress.runtime.processors.processor import Processor
from onnxpress.runtime.providers import is_cpu_only
from onnxpress.runtime.references import is_reference
from onnxpress.runtime.shape_limits import limited
from onnxpress.runtime.tensors import Array, Engine, Runner

Conversation = Sequence[Mapping[str, str]]
Input = str | tuple[str, str] | os.PathLike[str] | Image | bytes | Mapping[str, Any] | Conversation
_EMBEDDED_AT_ONCE = 1024
_OTHER_ALPHABETS = (
    "%d texts have letters that this bundle's trimmed vocabulary was not kept for, so their vectors may differ from "
    "the original's. Call the model itself to see which: their predictions have other_alphabet set."
)


@dataclass(frozen=True)
class Opened:
    """One of a bundle's files, ready to run."""

    bundle: Bundle
    precision: str
    processor: Processor
    run: Runner
    engine: EngineChoice


def open_model(
    bundle: PathLike,
    precision: str | None,
    provider: Names,
    threads: int | None,
    engine: str | None = None,
    wrap: Callable[[Engine], Engine] = lambda engine: engine,
) -> Opened:
    """Open one precision of a bundle in the chosen engine. `wrap` is applied to the engine of each ONNX file."""
    providers = as_providers(provider)

    def read(opened: Bundle) -> Opened:
        name = precision or opened.default_precision
        if not precision and opened.manifest.models[name].passed is False:
            raise OnnxpressError(
                f"Every file of {opened.folder} fell short of its checks when it was built. Build it again with a "
                f'higher precision, or name one to use it anyway: --precision {name} (precision="{name}" in Python).'
            )
        processor, entry = opened.processor(), opened.manifest.models.get(name)
        # Only the CPU gets one text at a time: a GPU would stand idle, and its answers vary with the batch anyway.
        if entry and entry.depends_on_batch and is_cpu_only(providers):
            processor = processor.without_padding()
        path = opened.model_path(name)

        def open_in(choice: EngineChoice) -> Opened:
            def open_one(path: Path) -> Engine:
                own = open_file(path, providers, threads, choice.name == FUSED, lasting=True)
                return wrap(limited(own, opened.manifest.limits) if opened.manifest.limits else own)

            return Opened(opened, name, processor, processor.open(path, open_one), choice)

        if (choice := choose_engine(opened, name, providers, engine)).name != FUSED:
            return open_in(choice)
        opened.refuse_damaged(opened.fused_files(name))
        reason = why_distrusted(opened, name, (model := open_in(choice)).run)
        return open_in(without_kernels(reason, engine)) if reason else model

    return read_one_version(as_path(bundle), read)


class Model:
    """A loaded bundle, callable with one input or many. It may be shared between threads, and pickled."""

    def __init__(
        self, bundle: PathLike, precision: str | None, provider: Names, threads: int | None, engine: str | None
    ) -> None:
        self._provider, self._threads, self._asked_engine = as_providers(provider), threads, engine
        self._opened = open_model(bundle, precision, self._provider, threads, engine)
        self.engine, self.engine_reason = self._opened.engine.name, self._opened.engine.reason
        self._folder = self._opened.bundle.folder.absolute()
        self.task, self.precision = self._opened.bundle.manifest.task, self._opened.precision

    @typed_as(Call)
    @listing()
    def __call__(self, inputs: Input | Iterable[Input], **options: Any) -> list[Prediction]:
        """Return one prediction for each input, in order.

        An input is a text, a tuple of two texts, a list of messages, a mapping of arrays, an image, or a recording as
        {"array": ..., "sampling_rate": ...}. Images and recordings may also be paths, or their files' bytes.
        """
        return self._opened.processor(self._opened.run, inputs, Call(**options))

    def forward(self, feed: Mapping[str, Any]) -> dict[str, Array]:
        """Run the graph on named input arrays, and return its outputs by name. Nothing is tokenized or decoded."""
        if not isinstance(feed, Mapping):
            raise OnnxpressError(f"forward takes arrays by their names, and was given a {type(feed).__name__}.")
        if self._opened.processor.generates:
            raise OnnxpressError(f"{self.task} runs its graph a token at a time. Call the model instead.")
        return dict(self._opened.run(feed))

    @typed_as(Call)
    @listing(("batch_size", *EMBEDDING_OPTIONS))
    def embed(self, inputs: Input | Iterable[Input], **options: Any) -> Array:
        """Return an embedding model's vectors, as one float32 array of shape [inputs, width]."""
        processor, call = self._opened.processor, Call(**options)
        if not processor.task.pools:
            raise OnnxpressError(f"{self.task} gives no vector for an input. Call the model instead.")
        processor.refuse_idle_options(call)
        items, parts = iter(processor.items(inputs, call)), []
        while some := list(itertools.islice(items, _EMBEDDED_AT_ONCE)):
            samples = [processor.sample(item, call) for item in some]
            if count := sum(map(processor.has_other_alphabet, samples)):  # an array cannot flag them
                logging.getLogger("onnxpress").warning(_OTHER_ALPHABETS, count)
            answers = processor.shaped_answers(self._opened.run, samples, call)
            parts.append(np.stack([answer.values for answer in answers]))
        return np.concatenate(parts) if parts else np.zeros((0, 0), np.float32)

    def __reduce__(self) -> tuple[object, ...]:
        """Pickle the files' contents, since another machine may not have the folder."""
        manifest = self._opened.bundle.manifest
        bundle = open_bundle(self._folder)
        if bundle.manifest.hashes != manifest.hashes:
            raise OnnxpressError(f"{self._folder} has changed since it was loaded. Load it again to pickle it.")
        names = [*bundle.model_files(self.precision), *(name for name in manifest.hashes if _is_setting(name))]
        if self._asked_engine != ONNX_RUNTIME and (fused := bundle.fused_files(self.precision)):
            names += [*fused, *filter(is_reference, manifest.hashes)]  # the next machine checks the kernels by these
        bundle.refuse_damaged(names)
        files = {name: (self._folder / name).read_bytes() for name in (*names, MANIFEST)}
        return _unpickled, (files, self.precision, self._provider, self._threads, self._asked_engine)


def _is_setting(name: str) -> bool:
    return name.endswith(".json") and "/" not in name


def _unpickled(
    files: Mapping[str, bytes], precision: str, provider: Names, threads: int | None, engine: str | None
) -> Model:
    folder = Path(tempfile.mkdtemp(prefix="onnxpress-"))
    try:
        for name, content in files.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_bytes(content)
        model = Model(folder, precision, provider, threads, engine)
    except BaseException:
        shutil.rmtree(folder)
        raise
    weakref.finalize(model, _remove, folder, os.getpid())
    return model


def _remove(folder: Path, owner: int) -> None:
    if os.getpid() == owner:  # a forked child must leave it to its parent
        shutil.rmtree(folder, ignore_errors=True)


def load(
    bundle: PathLike,
    *,
    precision: str | None = None,
    provider: Names = (),
    threads: int | None = None,
    engine: str | None = None,
) -> Model:
    """Load one precision of a bundle as a callable model. This does not import PyTorch.

    The default precision is the first quantized one that passed its checks, or fp32 if only that passed. An unchecked
    file comes after those, and a file that failed its checks is opened only if `precision` names it.

    `engine` is "fused" or "onnxruntime". The default is "fused" wherever it can run; `Model.engine` gives the choice.
    """
    return Model(bundle, precision, provider, threads, engine)
