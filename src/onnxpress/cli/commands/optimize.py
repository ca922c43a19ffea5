"""The `optimize` command."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Exit, Option

import onnxpress
from onnxpress.cli import options as shared
from onnxpress.cli.display import show, showing_progress


def optimize(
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
    with showing_progress("Starting") as progress:
        result = onnxpress.optimize(
            model,
            output,
            target=target,
            outputs=outputs,
            keep_padding=keep_padding,
            drop_padding=drop_padding,
            data=data,
            external_data=external_data,
            progress=progress,
        )
    show(result, as_json)
    raise Exit(0 if result.passed else 1)
