"""The `optimize` command."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Context, Exit, Option

import onnxpress
from onnxpress.cli import options as shared
from onnxpress.cli.display import forward


def optimize(
    context: Context,
    model: shared.InputFile,
    output: shared.OutputFile,
    target: Annotated[str, shared.TARGET] = "cpu",
    outputs: shared.Outputs = None,
    keep_padding: shared.KeepPadding = False,
    drop_padding: shared.DropPadding = False,
    data: Annotated[Path | None, Option(help="An .npz file of real inputs to check on as well.")] = None,
    external_data: shared.ExternalData = None,
    as_json: shared.Json = False,
) -> None:
    """Make an ONNX file faster, with the same answers."""
    result = forward(onnxpress.optimize, context)
    raise Exit(0 if result.passed else 1)
