"""The `bench` command."""

from __future__ import annotations

from typing import Annotated

from typer import Argument, Context, Option

import onnxpress
from onnxpress.cli import options as shared
from onnxpress.cli.display import forward


@shared.with_flags(shared.MODEL_FLAGS)
def bench(
    context: Context,
    models: Annotated[
        list[str], Argument(help="Bundles, .onnx files, or checkpoints and file.py:Class to run in PyTorch.")
    ],
    batch_sizes: Annotated[str, Option(metavar="N,N", help="Rows in a call.")] = "1,8",
    lengths: Annotated[str, Option(metavar="N,N", help="Tokens in a row.")] = "32,128",
    threads: Annotated[str, Option(metavar="N,N", help="Thread counts.")] = "1",
    new_tokens: Annotated[int, Option(help="Tokens to generate in a call, for a model that does.")] = 32,
    ragged: Annotated[bool, Option("--ragged", help="Give rows random lengths, and pad them.")] = False,
    seconds: Annotated[float, Option(help="How long to time each shape.")] = 2.0,
    task: shared.Task = None,
    provider: shared.Providers = None,
    engine: shared.Engine = None,
    as_json: shared.Json = False,
    **flags: object,
) -> None:
    """Time models side by side."""
    forward(onnxpress.bench, context, animated=False)
