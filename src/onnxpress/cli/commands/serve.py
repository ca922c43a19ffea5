"""The `serve` command."""

from __future__ import annotations

import contextlib
import json
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import onnxpress
from onnxpress.cli import options as shared
from onnxpress.cli.display import showing_progress
from onnxpress.text import printable


def serve(
    bundle: Annotated[Path, Argument(help="A folder that build wrote with --target web.")],
    port: Annotated[int, Option(help="The port on 127.0.0.1; 0 takes any free one.")] = 8000,
    as_json: shared.Json = False,
) -> None:
    """Serve a web bundle's demo page to this machine."""
    with showing_progress("Starting") as progress:
        server = onnxpress.serve(bundle, port=port, progress=progress)
    with server, contextlib.suppress(KeyboardInterrupt):
        line = f"Serving {printable(str(bundle))} at {server.url} until Ctrl-C."
        print(json.dumps({"url": server.url}) if as_json else line, flush=True)
        server.wait()
