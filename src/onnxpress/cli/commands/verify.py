"""The `verify` command."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument, Context, Exit, Option

import onnxpress
from onnxpress.cli import options as shared
from onnxpress.cli.display import forward


@shared.with_flags(shared.MODEL_FLAGS)
def verify(
    context: Context,
    model: Annotated[str, Argument(help="A bundle; or, with CANDIDATE, any model as the reference.")],
    candidate: Annotated[
        str | None, Argument(help="A bundle, an .onnx file or a checkpoint to compare with it.")
    ] = None,
    task: shared.Task = None,
    data: shared.Data = None,
    column: shared.Columns = None,
    samples: shared.Samples = None,
    min_agreement: shared.MinAgreement = None,
    min_overlap: shared.MinOverlap = None,
    vectors: Annotated[
        Path | None, Option(help="A .npy file of your stored vectors for the documents in --data, to search in.")
    ] = None,
    browser: Annotated[bool, Option("--browser", help="Also run the bundle in Chromium, on wasm and WebGPU.")] = False,
    provider: shared.Providers = None,
    threads: shared.Threads = None,
    as_json: shared.Json = False,
    **flags: object,
) -> None:
    """Check a bundle on this machine, or compare two models."""
    result = forward(onnxpress.verify, context)
    raise Exit(0 if result.passed else 1)
