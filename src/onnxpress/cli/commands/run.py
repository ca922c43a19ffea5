"""The `run` command."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import onnxpress
from onnxpress.cli import options as shared
from onnxpress.cli.display import show
from onnxpress.cli.generated_text import TextPrinter


def run(
    bundle: Annotated[Path, Argument(help="A folder that build wrote.")],
    inputs: Annotated[
        list[str], Argument(help="Texts, images, recordings or .npz files; - reads one a line from standard input.")
    ],
    query: Annotated[
        str | None, Option("--query", "--question", help="The first text of each pair; the inputs are the second.")
    ] = None,
    labels: Annotated[str | None, Option(metavar="A,B", help="Candidates for a zero-shot classifier.")] = None,
    precision: shared.BundlePrecision = None,
    provider: shared.Providers = None,
    threads: shared.Threads = None,
    batch_size: Annotated[int, Option(help="The most inputs in one call.")] = 32,
    chat: Annotated[bool, Option("--chat", help="Put each text into the model's chat template.")] = False,
    max_new_tokens: Annotated[int | None, Option(help="The most tokens to generate.", show_default="256")] = None,
    as_json: shared.Json = False,
) -> None:
    """Run a bundle on texts, images or recordings."""
    if inputs == ["-"]:
        inputs = shared.parse_lines(sys.stdin.buffer.read())
    printer = TextPrinter(inputs)
    predictions = onnxpress.run(
        bundle,
        inputs,
        query=query,
        labels=labels,
        precision=precision,
        provider=provider or (),
        threads=threads,
        batch_size=batch_size,
        chat=chat,
        max_new_tokens=max_new_tokens,
        on_text=None if as_json else printer,
    )
    if printer.has_printed:
        printer.finish(predictions)
    else:
        show(predictions, as_json, inputs)
