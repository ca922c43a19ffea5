"""The `inspect` command."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated

from typer import Argument

import onnxpress
from onnxpress.cli import options as shared
from onnxpress.cli.display import show


def inspect(
    model: Annotated[Path, Argument(help="An ONNX file or a bundle.")],
    precision: shared.BundlePrecision = None,
    as_json: shared.Json = False,
) -> None:
    """Show a file's inputs, outputs, operators and bytes."""
    show(onnxpress.inspect(model, precision=precision), as_json)
