"""The `quantize` command."""

from __future__ import annotations

from typing import Annotated

from typer import Context, Option

import onnxpress
from onnxpress.cli import options as shared
from onnxpress.cli.display import forward


def quantize(
    context: Context,
    model: shared.InputFile,
    output: shared.OutputFile,
    precision: Annotated[
        str | None,
        Option(help=f"One of {shared.PRECISION_NAMES.removeprefix('fp32, ')}.", show_default="int8-weights"),
    ] = None,
    target: Annotated[str, shared.TARGET] = "cpu",
    granularity: Annotated[
        str | None,
        Option(help="What shares a scale: tensor, channel or block.", show_default="block; channel for int8"),
    ] = None,
    block_size: shared.BlockSize = None,
    symmetric: Annotated[bool, Option("--symmetric/--asymmetric", help="Asymmetric adds zero points.")] = True,
    include: Annotated[
        list[str] | None, Option(metavar="PATTERN", help="Quantize only matching weights, nodes or operators.")
    ] = None,
    exclude: shared.Exclude = None,
    threads: Annotated[
        int | None, Option(help="How many threads to use.", show_default="one for each core, up to 4")
    ] = None,
    max_memory: Annotated[
        str | None, Option(metavar="SIZE", help="Use fewer threads to stay under this, such as 300MB.")
    ] = None,
    external_data: shared.ExternalData = None,
    dry_run: Annotated[
        bool, Option("--dry-run", help="Show the plan and the resulting size, and write nothing.")
    ] = False,
    as_json: shared.Json = False,
) -> None:
    """Quantize an ONNX file of any size, without running it."""
    forward(onnxpress.quantize, context)
