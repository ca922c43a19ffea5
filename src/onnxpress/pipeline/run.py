"""`run`: load a bundle and call it once."""

from __future__ import annotations

from collections.abc import Iterable

from onnxpress.bundle.reading import open_bundle
from onnxpress.pipeline.arguments import Names, PathLike, as_path
from onnxpress.pipeline.load import Input, load
from onnxpress.results import Prediction
from onnxpress.samples.sample import Kind
from onnxpress.tasks import find_task
from onnxpress.tasks.generation.writing import OnText


def takes_texts(bundle: PathLike) -> bool:
    return find_task(open_bundle(as_path(bundle)).manifest.task).kind in (Kind.TEXT, Kind.PAIR)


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
) -> list[Prediction]:
    """One prediction for each input. To call a model more than once, use `load`."""
    return load(bundle, precision=precision, provider=provider, threads=threads)(
        inputs,
        query=query,
        labels=labels,
        batch_size=batch_size,
        chat=chat,
        max_new_tokens=max_new_tokens,
        on_text=on_text,
    )
